-- The files of this folder are joined into one script. Each entry of `transitions` is one atomic change of state,
-- and is safe to send twice, because a client cannot tell a lost request from a lost reply.
--
-- ARGV: the transition's name, RQ's key prefix, a timestamp for RQ to display, the arguments as JSON, then payloads.

local VERSION = '2' -- of jobs and private keys
local KNOWN_VERSIONS = {['1'] = true, [VERSION] = true}
local call = redis.call
local transitions = {}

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
  'notes',     -- hash: ROLLOUT:NOTE -> attempt, token, seq, worker, spent, errors, revision, finished, cancel
  'backlog',   -- list: rollouts that wait for admission
  'suspects',  -- list: the same, for those on a last attempt after their worker died
  'admitted',  -- set: rollouts in the RQ queue
  'unwritten', -- hash: rollout -> its entry of `traces` that is not yet on disk
  'rescore',   -- set: rollouts whose trace the sink is to hand to the scorer again
  'begun',     -- set: groups that have some of their results and await others
  'past',      -- sorted set: the latest groups that a fed run has forgotten
  'holder',    -- string: the sink that holds the run
  'events', 'events-marks', 'completed', 'completed-marks', 'traces', 'traces-marks',
}
local function key(run, suffix) return 'rollstream:' .. run .. ':' .. suffix end

-- No run's name has a dot, so these cannot collide with a run's keys.
local RUNS = 'rollstream:.runs'       -- set
local OPEN = 'rollstream:.open'       -- sorted set: runs with work left for any stage, by when a rollout last started
local LEASES = 'rollstream:.leases'   -- sorted set: RUN:ROLLOUT by expiry
local POOLS = 'rollstream:.pools'     -- hash: RUN:ROLLOUT -> the pool that it runs in
local WORKERS = 'rollstream:.workers' -- hash: name -> description
local ALIVE = 'rollstream:.alive'     -- sorted set: worker by expiry
local FLEET = 'rollstream:.fleet'     -- hash: when any worker was last heard, and until when leases are spared
local function pool_key(pool) return 'rollstream:.pool:' .. pool end     -- set: the RUN:ROLLOUT that are running
local function taken_key(worker) return 'rollstream:.taken:' .. worker end -- string: the reply to its last take

-- A transition asks for the same few fields again and again, and each call costs as much as a hundred table lookups.
local known = {}
local function get(run, field)
  known[run] = known[run] or {}
  if known[run][field] == nil then known[run][field] = call('HGET', key(run, 'run'), field) end
  return known[run][field]
end
local function forget(run, step, ...)
  local fields = {...}
  for i = 1, known[run] and #fields or 0, step do known[run][fields[i]] = nil end
end
local function number(run, field) return tonumber(get(run, field)) or 0 end
local function set(run, ...) forget(run, 2, ...) call('HSET', key(run, 'run'), ...) end
local function unset(run, ...) forget(run, 1, ...) call('HDEL', key(run, 'run'), ...) end
local function add(run, field, amount) forget(run, 1, field) return call('HINCRBY', key(run, 'run'), field, amount) end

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

local function revision_of(run, rollout) return tonumber(note(run, rollout, 'revision')) or 1 end
local function group_of(rollout) return string.match(rollout, '^(.*)%-%d+$') end
local function state_of(run, rollout) return call('HGET', key(run, 'state'), rollout) end
local FINAL = {scored = true, error = true, cancelled = true}

local function members(run, group)
  local rollouts = {}
  for index = 0, number(run, 'rollouts') - 1 do rollouts[index + 1] = group .. '-' .. index end
  return rollouts
end

-- Whether none of its results is still to come. A group that Redis has forgotten had them all.
local function is_settled(run, group)
  for index = number(run, 'rollouts') - 1, 0, -1 do
    local state = state_of(run, group .. '-' .. index)
    if state and not FINAL[state] then return false end
  end
  return true
end

local function set_state(run, rollout, state)
  local old = state_of(run, rollout)
  if old then add(run, old, -1) else add(run, 'submitted', 1) end
  add(run, state, 1)
  call('HSET', key(run, 'state'), rollout, state)
end

-- A run is `fed` by a program, and is `taking` groups until that closes it.
local function has_all_results(run)
  local results = number(run, 'scored') + number(run, 'error') + number(run, 'cancelled')
  return results >= number(run, 'total') and (not get(run, 'taking') or get(run, 'stop') ~= false)
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Workers leave alone a version that they do not know, and a run whose streams someone has deleted.
local function is_served(run)
  return KNOWN_VERSIONS[get(run, 'v')] and call('EXISTS', key(run, 'completed'), key(run, 'traces')) == 2
end

-- The one that has waited longest comes first.
local function open_runs(only)
  local runs = {}
  for _, run in ipairs(only and {only} or call('ZRANGE', OPEN, 0, -1)) do
    if is_served(run) then runs[#runs + 1] = run end
  end
  return runs
end

-- The fields of a Job, in order.
local function describe_job(run, rollout, token, with_task)
  local attempt, revision, errors = notes(run, rollout, 'attempt', 'revision', 'errors')
  return {
    run, get(run, 'uid'), number(run, 'spec_version'), rollout, tonumber(attempt) or 0, tonumber(revision) or 1,
    token, with_task and call('HGET', key(run, 'tasks'), group_of(rollout)) or '', errors or '',
  }
end

-- A full Redis refuses a script whose first write could take memory, and lets any other finish. Transitions that
-- move finished work towards the disk call this first, since they are how memory is freed.
local function proceed_when_full() call('DEL', 'rollstream:.nothing') end
