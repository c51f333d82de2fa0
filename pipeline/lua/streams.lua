-- Appending to streams, and trimming them by bytes. A mark, "ID BYTES", says how many bytes came before an entry.

local function precedes(left, right)
  local left_ms, left_seq = string.match(left, '(%d+)%-(%d+)')
  local right_ms, right_seq = string.match(right, '(%d+)%-(%d+)')
  if left_ms ~= right_ms then return tonumber(left_ms) < tonumber(right_ms) end
  return tonumber(left_seq) < tonumber(right_seq)
end

local ENTRY_OVERHEAD = 64

-- Returns the entry's id, and whether it got a mark.
local function append(run, stream, size, ...)
  local id = call('XADD', key(run, stream), '*', ...)
  local total = add(run, stream .. '_bytes', size + ENTRY_OVERHEAD)
  local before = total - size - ENTRY_OVERHEAD
  local step = number(run, 'mark_bytes')
  local marked = math.floor(total / step) > math.floor(before / step)
  if marked then call('RPUSH', key(run, stream .. '-marks'), id .. ' ' .. before) end
  return id, marked
end

-- Keeps `tail` bytes, and everything from the entry `needed` on. Returns the bytes known to come before `needed`.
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
    call('XTRIM', key(run, stream), 'MINID', cut_id)
    call('LTRIM', marks, cut, -1)
  end
  return needed and passed or total
end

-- Trims what every group has acknowledged. Returns whether that is everything.
local function trim_acknowledged(run, stream, tail)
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
  local acknowledged = trim(run, stream, tail, needed)
  if acknowledged > number(run, stream .. '_acknowledged') then set(run, stream .. '_acknowledged', acknowledged) end
  return not needed
end

local function lag(run, stream) return number(run, stream .. '_bytes') - number(run, stream .. '_acknowledged') end

local function append_event(run, rollout, attempt, seq, kind, turn, data)
  local _, marked = append(
    run, 'events', #data, 'type', kind, 'rollout', rollout, 'attempt', attempt, 'seq', seq, 'turn', turn, 'data', data)
  if marked then trim(run, 'events', number(run, 'tail_bytes')) end
end

-- An event of the rollout's latest attempt, numbered after those that its worker sent.
local function announce(run, rollout, kind, data)
  append_event(run, rollout, note(run, rollout, 'attempt') or 0, bump_note(run, rollout, 'seq'), kind, '', data)
end

-- Hands a rollout to the scorer. Where there is no trace, the scorer writes one with the stop condition `stop`.
local function complete(run, rollout, trace, stop)
  set_state(run, rollout, 'completed')
  local id = append(run, 'completed', #trace, 'rollout', rollout, 'stop', stop, 'trace', trace)
  set(run, 'completed_last', id)
  add(run, 'unscored', 1)
end
