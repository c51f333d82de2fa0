-- Readers of `traces` other than the sink. All who hold a name read as one consumer, so each inherits what is pending.

local READER = 'reader'

local function feed_field(name, field) return 'feed:' .. name .. ':' .. field end

local function add_feed(run, name)
  if feed_groups(run)[name] then return end
  call('XGROUP', 'CREATE', key(run, 'traces'), name, 0)
  set(run, feed_field(name, 'missed'), number(run, 'traces_trimmed'))
end

local function remove_feed(run, name)
  for _, field in ipairs({'token', 'until', 'missed', 'stale'}) do unset(run, feed_field(name, field)) end
  return call('XGROUP', 'DESTROY', key(run, 'traces'), name)
end

-- A reader keeps its name past its lease, until another takes it.
local function keeps_feed(a)
  if get(a.run, 'uid') ~= a.uid or get(a.run, feed_field(a.name, 'token')) ~= a.token then return false end
  set(a.run, feed_field(a.name, 'until'), now + a.lease)
  return true
end

-- Returns 'held', 'made', 'gone', 'busy' or 'late'; and the milliseconds to wait, or the entries that are no more.
function transitions.hold_feed(a)
  local run, name = a.run, a.name
  if get(run, 'uid') ~= a.uid then return {'gone', 0} end
  local wait = number(run, feed_field(name, 'until')) - now
  if wait > 0 and get(run, feed_field(name, 'token')) ~= a.token then return {'busy', wait} end
  local known = feed_groups(run)[name]
  local missed = number(run, known and feed_field(name, 'missed') or 'traces_trimmed')
  if missed > 0 and not a.late_ok then return {'late', missed} end
  add_feed(run, name)
  set(run, feed_field(name, 'token'), a.token, feed_field(name, 'until'), now + a.lease, feed_field(name, 'missed'), 0)
  return {known and 'held' or 'made', missed}
end

function transitions.renew_feed(a)
  proceed_when_full()
  return keeps_feed(a) and 1 or 0
end

-- Returns the entries after `after`, whether or not they were delivered before. Where there are none: which of the
-- `open_groups` will get no more; whether the run will; and why the run stands still, if it does.
function transitions.read_feed(a)
  proceed_when_full()
  local run = a.run
  if not keeps_feed(a) then return false end
  local entries = read_traces(run, a.name, READER, a.after, a.count)
  local settled, version = {}, get(run, 'policy_version') or ''
  if #entries > 0 then return {entries, settled, 0, '', version} end
  for _, group in ipairs(a.open_groups) do
    if is_settled(run, group) then settled[#settled + 1] = group end
  end
  local idle = number(run, 'running') + number(run, 'completed') + call('HLEN', key(run, 'unwritten')) == 0
  local why = number(run, 'queued') == 0 and 'empty' or select(2, room(run)) == READER_BEHIND and 'behind' or ''
  return {entries, settled, has_all_results(run) and 1 or 0, idle and why or '', version}
end

-- `stale` says that the entries are those of one group that was withheld.
function transitions.acknowledge_feed(a)
  proceed_when_full()
  if not keeps_feed(a) then return 0 end
  local news = 0
  for _, id in ipairs(a.ids) do news = news + call('XACK', key(a.run, 'traces'), a.name, id) end
  if a.stale and news > 0 then add(a.run, feed_field(a.name, 'stale'), a.stale) end
  trim_acknowledged(a.run, 'traces', number(a.run, 'tail_bytes'))
  return 1
end

function transitions.drop_feed(a)
  proceed_when_full()
  if not is_served(a.run) or not feed_groups(a.run)[a.name] then return 0 end
  remove_feed(a.run, a.name)
  tidy(a.run)
  return 1
end

function transitions.inspect_feeds(a)
  local feeds = {}
  for name, group in pairs(is_served(a.run) and feed_groups(a.run) or {}) do
    -- Redis 6.2 does not count what a group has yet to read.
    local unread = group.lag or (group['last-delivered-id'] == (get(a.run, 'traces_last') or '0-0') and 0) or nil
    feeds[#feeds + 1] = cjson.encode({
      name = name, unacknowledged = group.pending, lag = unread and unread + group.pending,
      stale = number(a.run, feed_field(name, 'stale')), has_reader = number(a.run, feed_field(name, 'until')) > now,
    })
  end
  return feeds
end
