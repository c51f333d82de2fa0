-- Feeds: named readers of `traces` other than the sink, such as a trainer. Each feed is a consumer group, held by one
-- reader at a time. All readers use the same consumer name, so a new reader gets the entries that the previous one did
-- not acknowledge.

local READER = 'reader'

-- Creates the feed if it does not exist, and records how many entries were trimmed before it could read them.
local function add_feed(run, name)
  if feed_groups(run)[name] then return end
  call('XGROUP', 'CREATE', key(run, 'traces'), name, 0)
  set(run, feed_field(name, 'missed'), number(run, 'traces_trimmed'))
end

local function remove_feed(run, name)
  for _, field in ipairs({'token', 'until', 'missed', 'stale', 'unpacks', 'mode', 'max_staleness', 'version'}) do
    unset(run, feed_field(name, field))
  end
  return call('XGROUP', 'DESTROY', key(run, 'traces'), name)
end

-- Renews the reader's lease and returns true, or returns false if it has lost the feed or Redis may have gone
-- back in time. A reader whose lease has expired keeps the feed until another reader takes it.
local function renew_reader(a)
  if get(a.run, 'uid') ~= a.uid or get(a.run, feed_field(a.name, 'token')) ~= a.token then return false end
  if a.epoch and a.epoch ~= epoch() then return false end
  set(a.run, feed_field(a.name, 'until'), now + a.lease)
  return true
end

-- Records what the reader takes as stale, for staleness.lua.
local function note_freshness(a)
  for _, name in ipairs({'mode', 'max_staleness', 'version'}) do
    if a[name] then set(a.run, feed_field(a.name, name), a[name]) else unset(a.run, feed_field(a.name, name)) end
  end
end

-- Tries to make the caller the feed's reader (FeedClient.hold). Returns an outcome, a number and the epoch:
-- - 'held', or 'made' if the feed had to be created: success, with the number of entries that the feed missed.
-- - 'late': refused, because that many entries were trimmed before the feed was created and `a.late_ok` is not set.
-- - 'busy': refused, because another reader's lease lasts for that many more milliseconds.
-- - 'gone': the run was deleted or replaced or, for a reader that comes back after `a.epoch`, the feed was lost.
-- - 'lost': Redis has lost the run, and its producer may yet bring it back.
function transitions.hold_feed(a)
  proceed_when_full()
  local run, name = a.run, a.name
  if get(run, 'uid') ~= a.uid then return {transitions.is_lost(a) and 'lost' or 'gone', 0, epoch()} end
  if a.epoch and (a.epoch == epoch() or (get(run, 'was_lost') and not get(run, 'fed'))) then return {'gone', 0, ''} end
  local wait = number(run, feed_field(name, 'until')) - now
  if wait > 0 and get(run, feed_field(name, 'token')) ~= a.token then return {'busy', wait, epoch()} end
  local known = feed_groups(run)[name]
  local missed = number(run, known and feed_field(name, 'missed') or 'traces_trimmed')
  if missed > 0 and not a.late_ok then return {'late', missed, epoch()} end
  add_feed(run, name)
  set(run, feed_field(name, 'token'), a.token, feed_field(name, 'until'), now + a.lease, feed_field(name, 'missed'), 0)
  set(run, feed_field(name, 'unpacks'), 1)
  note_freshness(a)
  return {known and 'held' or 'made', missed, epoch()}
end

-- Renews the reader's lease, or ends it if `a.lease` is 0 (FeedClient.renew and release). Returns 0 if it lost the
-- feed.
function transitions.renew_feed(a)
  proceed_when_full()
  return renew_reader(a) and 1 or 0
end

-- Reads the entries after `a.after`, whether or not they were delivered before (FeedClient.read). Returns the fields of
-- a FeedPage, or false if the reader has lost the feed. If there are no entries, the reply also says which of
-- `a.open_groups` will get no more results, whether the run has all its results, and why the run is idle or
-- parked, if it is.
function transitions.read_feed(a)
  proceed_when_full()
  local run = a.run
  if not renew_reader(a) then return false end
  note_freshness(a)
  stop_stale(run)
  local entries = read_traces(run, a.name, READER, a.after, a.count)
  local settled, version, rewound_to = {}, get(run, 'policy_version') or '', get(run, 'rewound_to') or ''
  if #entries > 0 or a.count == 0 then return {entries, settled, 0, '', version, '', rewound_to} end
  -- After a rollback, a group that has no state may be about to be submitted again.
  local is_recovering = awaits_check(run) or now < number(run, 'rolled_at') + CLIENT_LEASE
  for _, group in ipairs(is_recovering and get(run, 'taking') and {} or a.open_groups) do
    if is_settled(run, group) then settled[#settled + 1] = group end
  end
  local idle = number(run, 'running') + number(run, 'completed') + call('HLEN', key(run, 'unwritten')) == 0
  local why = number(run, 'queued') == 0 and 'empty' or select(2, room(run)) == HELD.reader and 'behind' or ''
  local halted = get(run, 'parked') and get(run, 'halt') or ''
  why = get(run, 'paused') and 'paused' or idle and why or ''
  local has_no_submitter = get(run, 'taking') and number(run, 'client_seen_at') < number(run, 'rolled_at')
  if why == 'empty' and has_no_submitter and not is_recovering then why = 'abandoned' end
  return {entries, settled, has_all_results(run) and 1 or 0, why, version, halted, rewound_to}
end

-- Acknowledges entries, and trims the stream (FeedClient.acknowledge). `a.stale` is how many groups or traces among
-- them were skipped as too old. It is counted only if an entry was still pending, so a repeated request counts once.
function transitions.acknowledge_feed(a)
  proceed_when_full()
  if not renew_reader(a) then return 0 end
  local acknowledged = 0
  for _, id in ipairs(a.ids) do acknowledged = acknowledged + call('XACK', key(a.run, 'traces'), a.name, id) end
  if a.stale and acknowledged > 0 then add(a.run, feed_field(a.name, 'stale'), a.stale) end
  trim_acknowledged(a.run, 'traces', number(a.run, 'tail_bytes'))
  return 1
end

-- Deletes a feed, so that the run no longer keeps entries for it (control.drop_feed).
function transitions.drop_feed(a)
  proceed_when_full()
  if not is_served(a.run) or not feed_groups(a.run)[a.name] then return 0 end
  remove_feed(a.run, a.name)
  tidy(a.run)
  return 1
end

-- Returns each feed's FeedStatus as JSON (status.list_feeds).
function transitions.inspect_feeds(a)
  local feeds = {}
  for name, group in pairs(is_served(a.run) and feed_groups(a.run) or {}) do
    -- Redis 6.2 does not report `lag`, so there the number of unread entries is known only when it is 0.
    local unread = group.lag or (group['last-delivered-id'] == (get(a.run, 'traces_last') or '0-0') and 0) or nil
    feeds[#feeds + 1] = cjson.encode({
      name = name, unacknowledged = group.pending, lag = unread and unread + group.pending,
      stale = number(a.run, feed_field(name, 'stale')), has_reader = number(a.run, feed_field(name, 'until')) > now,
    })
  end
  return feeds
end
