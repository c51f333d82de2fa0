-- Appends to a run's streams, reads `traces` in batches, and trims the streams by size. This file has no transition of
-- its own.
--
-- Redis cannot trim a stream by bytes, so each stream has a list of marks, one about every `mark_bytes`. A mark, "ID
-- BYTES", records how many bytes were appended before the entry ID.

-- Returns whether the stream id `left` is earlier than `right`.
local function precedes(left, right)
  local left_ms, left_seq = string.match(left, '(%d+)%-(%d+)')
  local right_ms, right_seq = string.match(right, '(%d+)%-(%d+)')
  if left_ms ~= right_ms then return tonumber(left_ms) < tonumber(right_ms) end
  return tonumber(left_seq) < tonumber(right_seq)
end

local ENTRY_OVERHEAD = 64
local SINK = 'sink'

-- Adds `bytes`, the size of the new entries from `id` on, to the stream's total. Returns whether `id` got a mark.
local function account(run, stream, id, bytes)
  local was_changed, total, step = changed[run], add(run, stream .. '_bytes', bytes), number(run, 'mark_bytes')
  -- No stage has anything to do because of an event.
  if stream == 'events' then changed[run] = was_changed end
  local marked = math.floor(total / step) > math.floor((total - bytes) / step)
  if marked then call('RPUSH', key(run, stream .. '-marks'), id .. ' ' .. (total - bytes)) end
  return marked
end

local function append(run, stream, size, ...)
  local id = call('XADD', key(run, stream), '*', ...)
  account(run, stream, id, size + ENTRY_OVERHEAD)
  return id
end

-- Trims the stream, keeping at least its last `tail` bytes and every entry from the id `needed` on. Returns how many
-- bytes the marks show to come before `needed`, or the stream's total if `needed` is nil.
local function trim(run, stream, tail, needed)
  local marks, total = key(run, stream .. '-marks'), number(run, stream .. '_bytes')
  local passed, cut, cut_id = 0, nil, nil
  for i, mark in ipairs(call('LRANGE', marks, 0, -1)) do
    local id, before = string.match(mark, '(%S+) (%S+)')
    if needed and precedes(needed, id) then break end
    passed = tonumber(before)
    if total - passed >= tail then cut, cut_id = i, id end
  end
  if cut then
    add(run, stream .. '_trimmed', call('XTRIM', key(run, stream), 'MINID', cut_id))
    call('LTRIM', marks, cut, -1)
  end
  return needed and passed or total
end

-- Returns the id from which some consumer group still needs the stream, or nil if all have acknowledged all of it.
local function first_needed(run, stream)
  local last, needed = get(run, stream .. '_last') or '0-0', nil
  for _, flat in ipairs(call('XINFO', 'GROUPS', key(run, stream))) do
    local group, first = as_table(flat), nil
    if group.pending > 0 then
      first = call('XPENDING', key(run, stream), group.name)[2]
    elseif precedes(group['last-delivered-id'], last) then
      first = group['last-delivered-id']
    end
    if first and (not needed or precedes(first, needed)) then needed = first end
  end
  return needed
end

-- Trims the entries that every consumer group has acknowledged, apart from the last `tail` bytes. Returns whether every
-- consumer group has acknowledged the whole stream.
local function trim_acknowledged(run, stream, tail)
  local needed = first_needed(run, stream)
  local acknowledged = trim(run, stream, tail, needed)
  if acknowledged > number(run, stream .. '_acknowledged') then set(run, stream .. '_acknowledged', acknowledged) end
  return not needed
end

-- Returns the consumer groups of `traces` by name, without the sink's. Each is a feed.
local function feed_groups(run)
  local groups = {}
  for _, flat in ipairs(call('XINFO', 'GROUPS', key(run, 'traces'))) do
    local group = as_table(flat)
    if group.name ~= SINK then groups[group.name] = group end
  end
  return groups
end

local function feed_field(name, field) return 'feed:' .. name .. ':' .. field end

-- Returns whether the group's traces may have their tokens packed (schemas/packed_tokens.py). They may if it has a
-- reader besides the sink, and each such reader is one of ours, which unpacks them.
local function may_pack(run, group)
  if not get(run, 'trains') then return false end
  local has_reader = group_note(run, group, 'client')
  for name in pairs(feed_groups(run)) do
    if not get(run, feed_field(name, 'unpacks')) then return false end
    has_reader = true
  end
  return has_reader
end

local BATCH_BYTES = 16 * 2 ^ 20

-- Reads a batch of `traces` for a consumer: first its unacknowledged entries after the id `after`, then new entries.
-- Each is returned as {id, rollout, trace}. A batch never ends between the seats of one rollout.
local function read_traces(run, group, consumer, after, count)
  local entries, bytes, seats_left = {}, 0, 0
  while seats_left > 0 or (#entries < count and bytes < BATCH_BYTES) do
    local reply = call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', 1, 'STREAMS', key(run, 'traces'), after)
    local entry = reply and reply[1][2][1]
    if entry then
      local fields = as_table(entry[2] or {})
      entries[#entries + 1] = {entry[1], fields.rollout or '', fields.trace or ''}
      bytes = bytes + #(fields.trace or '')
      seats_left = (seats_left > 0 and seats_left or tonumber(fields.seats) or 1) - 1
      if after ~= '>' then after = entry[1] end
    elseif after ~= '>' then
      after = '>'
    else
      break
    end
  end
  return entries
end

-- Returns how many bytes the stream's slowest consumer group has not acknowledged, as of the last trim.
local function lag(run, stream) return number(run, stream .. '_bytes') - number(run, stream .. '_acknowledged') end

-- Appends events, each given as {seq, type, turn, data, rollout, attempt}, and trims the stream. Their bytes are
-- counted several events at a time, which halves the cost of an event.
local function append_events(run, events)
  local stream, step, first, bytes = key(run, 'events'), number(run, 'mark_bytes'), nil, 0
  for i, event in ipairs(events) do
    local id = call('XADD', stream, '*',
      'type', event[2], 'rollout', event[5], 'attempt', event[6], 'seq', event[1], 'turn', event[3], 'data', event[4])
    first, bytes = first or id, bytes + #event[4] + ENTRY_OVERHEAD
    if i == #events or bytes >= step / 8 then
      if account(run, 'events', first, bytes) then trim(run, 'events', number(run, 'tail_bytes')) end
      first, bytes = nil, 0
    end
  end
end

-- Appends an event of the script's own to the rollout's latest attempt, numbered after those that its worker sent.
local function announce(run, rollout, kind, data)
  local attempt = note(run, rollout, 'attempt') or 0
  append_events(run, {{bump_note(run, rollout, 'seq'), kind, '', data, rollout, attempt}})
end

-- Hands a rollout to the scorer, through the `completed` stream. If `trace` is empty, the scorer creates a trace with
-- the stop condition `stop`.
local function complete(run, rollout, trace, stop)
  set_state(run, rollout, 'completed')
  drop_journal(run, rollout)
  local id = append(run, 'completed', #trace, 'rollout', rollout, 'stop', stop, 'trace', trace)
  set(run, 'completed_last', id)
  add(run, 'unscored', 1)
end
