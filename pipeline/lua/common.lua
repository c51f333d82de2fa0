-- The files of this folder are joined into one script. Each entry of `transitions` is one atomic change of state,
-- and is safe to send twice, because a client cannot tell a lost request from a lost reply.
--
-- ARGV: the transition's name, RQ's key prefix, a timestamp for RQ to display, the arguments as JSON, then payloads.

local VERSION = '1' -- of jobs and private keys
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
  'notes',     -- hash: ROLLOUT:NOTE -> attempt, token, seq, worker, spent, errors, revision, finished
  'backlog',   -- list: rollouts that wait for admission
  'suspects',  -- list: the same, for those on a last attempt after their worker died
  'admitted',  -- set: rollouts in the RQ queue
  'unwritten', -- hash: rollout -> its entry of `traces` that is not yet on disk
  'rescore',   -- set: rollouts whose trace the sink is to hand to the scorer again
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

local function get(run, field) return call('HGET', key(run, 'run'), field) end
local function number(run, field) return tonumber(get(run, field)) or 0 end
local function set(run, ...) call('HSET', key(run, 'run'), ...) end
local function unset(run, ...) call('HDEL', key(run, 'run'), ...) end
local function add(run, field, amount) return call('HINCRBY', key(run, 'run'), field, amount) end

local function note(run, rollout, name) return call('HGET', key(run, 'notes'), rollout .. ':' .. name) end
local function set_note(run, rollout, name, value) call('HSET', key(run, 'notes'), rollout .. ':' .. name, value) end
local function bump_note(run, rollout, name) return call('HINCRBY', key(run, 'notes'), rollout .. ':' .. name, 1) end
local function drop_notes(run, rollout, ...)
  for _, name in ipairs({...}) do call('HDEL', key(run, 'notes'), rollout .. ':' .. name) end
end

local function revision_of(run, rollout) return tonumber(note(run, rollout, 'revision')) or 1 end
local function group_of(rollout) return string.match(rollout, '^(.*)%-%d+$') end
local function state_of(run, rollout) return call('HGET', key(run, 'state'), rollout) end
local FINAL = {scored = true, error = true, cancelled = true}

local function set_state(run, rollout, state)
  local old = state_of(run, rollout)
  if old then add(run, old, -1) else add(run, 'submitted', 1) end
  add(run, state, 1)
  call('HSET', key(run, 'state'), rollout, state)
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Workers leave alone a version that they do not know, and a run whose streams someone has deleted.
local function is_served(run)
  return get(run, 'v') == VERSION and call('EXISTS', key(run, 'completed'), key(run, 'traces')) == 2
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
  return {
    run, get(run, 'uid'), number(run, 'spec_version'), rollout, tonumber(note(run, rollout, 'attempt')) or 0,
    revision_of(run, rollout), token, with_task and call('HGET', key(run, 'tasks'), group_of(rollout)) or '',
    note(run, rollout, 'errors') or '',
  }
end

-- A full Redis refuses a script whose first write could take memory, and lets any other finish. Transitions that
-- move finished work towards the disk call this first, since they are how memory is freed.
local function proceed_when_full() call('DEL', 'rollstream:.nothing') end
