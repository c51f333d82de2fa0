-- Shared definitions: the key layout, and helpers for a run's fields and for a rollout's state and notes.
--
-- scripts.py joins the files of this folder, in the order of its `_PARTS`. Each function in `transitions` is one atomic
-- change of state. It must be safe to send twice, because a client cannot tell a lost request from a lost reply. A
-- transition receives its arguments as the table `a`.
--
-- A rollout's state moves through these files:
-- - queued: runs.lua or groups.lua adds it to the run's backlog, and admission.lua moves it into the RQ queue.
-- - running: sessions.lua starts an attempt under its worker's lease (leases.lua). If the lease expires,
--   `transitions.heartbeat` in fleet.lua notices and calls `expire` in sessions.lua.
-- - completed: it waits in the `completed` stream for a scorer (scoring.lua).
-- - scored, error or cancelled: its result is in the `traces` stream, for the sink (storing.lua) and feeds (feeds.lua).
--
-- ARGV: the transition's name, RQ's key prefix, a timestamp for RQ to display, the arguments as JSON, then payloads.

local VERSION = '6' -- the format version of jobs and private keys
local KNOWN_VERSIONS = {['1'] = true, ['2'] = true, ['3'] = true, ['4'] = true, ['5'] = true, [VERSION] = true}
local call = redis.call
local transitions, arguments = {}, cjson.decode(ARGV[4])

-- Payloads are large values, such as tasks and traces, that are passed outside the JSON. They are read in order.
local cursor = 4
local function next_payload()
  cursor = cursor + 1
  return ARGV[cursor]
end

-- Every lease is measured on the server's clock, so the hosts' clocks do not matter.
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- A run's keys are rollstream:RUN:SUFFIX.
local SUFFIXES = {
  'run',       -- hash: spec, settings, counts by state
  'tasks',     -- hash: group -> task, until the whole group is scored
  'hashes',    -- hash: group -> the task's hash and id
  'state',     -- hash: rollout -> queued, running, completed, scored, error or cancelled
  'notes',     -- hash: ROLLOUT:NOTE -> the value of one of the rollout's notes, which are listed below
  'backlog',   -- list: rollouts that wait for admission to the RQ queue
  'ranked',    -- sorted set: the part of the backlog that has a priority other than 0 (see admission.lua)
  'suspects',  -- list: rollouts that wait for their last attempt after their worker died
  'delayed',   -- sorted set: rollouts that failed, by when their retry may join the backlog
  'admitted',  -- set: rollouts in the RQ queue
  'unwritten', -- hash: rollout -> the id of its last `traces` entry, until the sink has written it
  'rescore',   -- set: rollouts whose trace the sink must read from disk and send to the scorer again
  'begun',     -- set: groups that have some of their results, but not all
  'past',      -- sorted set: the groups most recently deleted from a fed run (see groups.lua)
  'clients',   -- sorted set: the programs that have a fed run open, by when their lease expires (see groups.lua)
  'sampled',   -- sorted set: rollouts of a fed run, by the policy version of their first call (see staleness.lua)
  'callers',   -- hash: a worker's account -> the last pause or unpause that it has obeyed (see pauses.lua)
  'spenders',  -- hash: a worker's account -> what it last reported to have spent (see accounts.lua)
  'journaled', -- set: rollouts that have a journal
  'taskless',  -- set: failed rollouts to retry once a producer has sent their freed task again
  'only_stored', -- set: groups of a fed run that have results in its folder, but that Redis has lost
  'lost',      -- string: the folder of a run of this name that Redis has lost (see rollbacks.lua)
  'holder',    -- string: the sink that holds the run
  -- The three streams, each with its list of marks (see streams.lua).
  'events', 'events-marks', 'completed', 'completed-marks', 'traces', 'traces-marks',
}
local function key(run, suffix) return 'rollstream:' .. run .. ':' .. suffix end
-- A stream of the results that one client of a fed run awaits. It expires by itself.
local function replies_key(run, client) return key(run, 'replies:' .. client) end
-- A hash of a rollout's answered model calls, kept for its later attempts (workers/gateway/journal.py). Each is stored
-- under its own digest, so that sending it twice stores it once.
local function journal_key(run, rollout) return key(run, 'journal:' .. rollout) end

-- No run's name has a dot, so these cannot collide with a run's keys.
local RUNS = 'rollstream:.runs'       -- set: the name of every run
local OPEN = 'rollstream:.open'       -- sorted set: runs with work left for any stage, least recently served first
local LEASES = 'rollstream:.leases'   -- sorted set: RUN:ROLLOUT that has a lease of its own, by when that expires
local POOLS = 'rollstream:.pools'     -- hash: RUN:ROLLOUT -> the pool that it runs in
local WORKERS = 'rollstream:.workers' -- hash: worker's name -> its description as JSON
local ALIVE = 'rollstream:.alive'     -- sorted set: worker's name, by when it counts as dead
local FLEET = 'rollstream:.fleet'     -- hash: last heartbeat, end of the grace period, count of starts, server, epoch
local function pool_key(pool) return 'rollstream:.pool:' .. pool end     -- set: the RUN:ROLLOUT that are running
local function taken_key(worker) return 'rollstream:.taken:' .. worker end -- string: the result of its last `take`

-- Accessors for the run's hash. Reads are cached for one transition, because it reads the same few fields many times
-- and each Redis call costs as much as a hundred table lookups.
local known = {}
local changed = {} -- the set of the runs that this transition has changed (see indexes.lua)
local function load(run, ...)
  local fields = {...}
  known[run] = known[run] or {}
  for i, value in ipairs(call('HMGET', key(run, 'run'), ...)) do known[run][fields[i]] = value end
end
local function get(run, field)
  known[run] = known[run] or {}
  if known[run][field] == nil then known[run][field] = call('HGET', key(run, 'run'), field) end
  return known[run][field]
end
local function uncache(run, step, ...)
  local fields = {...}
  changed[run] = true
  for i = 1, known[run] and #fields or 0, step do known[run][fields[i]] = nil end
end
local function number(run, field) return tonumber(get(run, field)) or 0 end
local function set(run, ...) uncache(run, 2, ...) call('HSET', key(run, 'run'), ...) end
local function unset(run, ...) uncache(run, 1, ...) call('HDEL', key(run, 'run'), ...) end
local function add(run, field, amount) uncache(run, 1, field) return call('HINCRBY', key(run, 'run'), field, amount) end

-- Notes are a rollout's own fields:
-- - attempt: the number of its latest attempt.
-- - token, worker: the fencing token and the worker's name, while it is running.
-- - seq: the sequence number of its latest event.
-- - spent: how many retries it has used.
-- - reruns: how often it was run again without using a retry, because its agent gave up on a held call.
-- - errors: the errors of its attempts so far, one JSON object a line.
-- - revision: the revision of its result, which rises each time that the result is to be replaced.
-- - finished: the agent's work ended normally but was not scored, so `retry` only needs to score it again.
-- - cancel: it was cancelled after it had started.
-- - errors_retried: how many of its group's `retry_errors` it has used.
--
-- A fed run's group has notes too, for what it was submitted with: size, priority, retry_errors, and client, the id of
-- the client that awaits its results.
local function note(run, rollout, name) return call('HGET', key(run, 'notes'), rollout .. ':' .. name) end
local function set_note(run, rollout, name, value) call('HSET', key(run, 'notes'), rollout .. ':' .. name, value) end
local function bump_note(run, rollout, name) return call('HINCRBY', key(run, 'notes'), rollout .. ':' .. name, 1) end
local function note_fields(rollout, ...)
  local fields = {...}
  for i, name in ipairs(fields) do fields[i] = rollout .. ':' .. name end
  return unpack(fields)
end
local function notes(run, rollout, ...) return unpack(call('HMGET', key(run, 'notes'), note_fields(rollout, ...))) end
local function drop_notes(run, rollout, ...) call('HDEL', key(run, 'notes'), note_fields(rollout, ...)) end

local function drop_journal(run, rollout)
  if get(run, 'has_journals') and call('SREM', key(run, 'journaled'), rollout) == 1 then
    call('UNLINK', journal_key(run, rollout))
  end
end

local function revision_of(run, rollout) return tonumber(note(run, rollout, 'revision')) or 1 end
local function group_of(rollout) return string.match(rollout, '^(.*)%-%d+$') end
local function state_of(run, rollout) return call('HGET', key(run, 'state'), rollout) end
local FINAL = {scored = true, error = true, cancelled = true}
local function is_written(run, rollout)
  return FINAL[state_of(run, rollout)] and call('HEXISTS', key(run, 'unwritten'), rollout) == 0
end

local function group_note(run, group, name) return get(run, 'fed') and note(run, group, name) end
local function size_of(run, group) return tonumber(group_note(run, group, 'size') or get(run, 'rollouts')) or 0 end

-- Returns the ids of the group's rollouts. A rollout's id is GROUP-INDEX.
local function members(run, group)
  local rollouts = {}
  for index = 0, size_of(run, group) - 1 do rollouts[index + 1] = group .. '-' .. index end
  return rollouts
end

-- Returns whether every rollout of the group has its result. A rollout with no state counts as having one, because a
-- fed run deletes a group's state only when the whole group is on disk.
local function is_settled(run, group)
  for index = size_of(run, group) - 1, 0, -1 do
    local state = state_of(run, group .. '-' .. index)
    if state and not FINAL[state] then return false end
  end
  return true
end

-- Sets the rollout's state, and updates the run's count for each state.
local function set_state(run, rollout, state)
  local old = state_of(run, rollout)
  if old then add(run, old, -1) else add(run, 'submitted', 1) end
  add(run, state, 1)
  call('HSET', key(run, 'state'), rollout, state)
end

-- Returns whether the run will get no more results. A fed run gets its groups from a program, so it can get more for as
-- long as `taking` is set, unless it has been stopped.
local function has_all_results(run)
  local results = number(run, 'scored') + number(run, 'error') + number(run, 'cancelled')
  return results >= number(run, 'total') and (not get(run, 'taking') or get(run, 'stop') ~= false)
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Returns whether the run's version is known, and nobody has deleted its streams.
local function is_intact(run)
  return KNOWN_VERSIONS[get(run, 'v')] and call('EXISTS', key(run, 'completed'), key(run, 'traces')) == 2
end

-- Returns whether this worker should serve the run. It skips one whose spec it cannot read, which it names in
-- `unreadable`, until the spec changes.
local function is_served(run)
  local skipped = arguments.unreadable and arguments.unreadable[run]
  if skipped and skipped == (get(run, 'uid') or '') .. ' ' .. number(run, 'spec_version') then return false end
  return is_intact(run)
end

-- Returns a text that changes whenever Redis may have lost writes (see rollbacks.lua). It starts with the time of that.
local function epoch()
  call('HSETNX', FLEET, 'epoch', now)
  return call('HGET', FLEET, 'epoch')
end

-- Returns whether the run waits for a sink to compare it with its folder. If it is not known to have one, it waits only
-- for as long as a live sink takes to turn up.
local function awaits_check(run)
  return get(run, 'unchecked') and (get(run, 'home') or now < number(run, 'rolled_at') + 3000) and true or false
end

-- Returns the runs that the worker serves, with the one that least recently started a rollout first. `only` is their
-- names, with commas between them. Without it this reads every open run, which a poll must not do.
local function open_runs(only)
  local runs, starts = {}, {}
  for run in string.gmatch(only or table.concat(call('ZRANGE', OPEN, 0, -1), ','), '[^,]+') do
    if not starts[run] and is_served(run) then
      starts[run] = tonumber(call('ZSCORE', OPEN, run))
      runs[#runs + 1] = starts[run] and run or nil
    end
  end
  table.sort(runs, function(left, right)
    return starts[left] < starts[right] or starts[left] == starts[right] and left < right
  end)
  return runs
end

-- Returns the fields of a Job (schemas/job.py), in order.
local function describe_job(run, rollout, token, with_task)
  local attempt, revision, errors = notes(run, rollout, 'attempt', 'revision', 'errors')
  return {
    run, get(run, 'uid'), number(run, 'spec_version'), rollout, tonumber(attempt) or 0, tonumber(revision) or 1,
    token, with_task and call('HGET', key(run, 'tasks'), group_of(rollout)) or '', errors or '',
  }
end

-- Lets the transition run even when Redis is out of memory. A full Redis refuses a script whose first write could use
-- memory, but lets any other script finish, so this makes the first write a harmless DEL. Transitions that move
-- finished work towards the disk call it first, because they are how memory is freed.
local function proceed_when_full() call('DEL', 'rollstream:.nothing') end
