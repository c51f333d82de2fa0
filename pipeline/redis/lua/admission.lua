-- Which rollouts may go from a run's backlog into the RQ queue. Every run gets the same small window and refills it
-- at the back of the queue, so runs take turns whatever their size.

local WINDOW = 8
local FATAL_ERRORS_TO_STOP = 5

-- True while every rollout that has ended met an error that no retry mends, such as a bad key.
local function is_hopeless(run)
  return number(run, 'fatal') >= FATAL_ERRORS_TO_STOP and number(run, 'viable') == 0
end

local READER_BEHIND = 'the sink or a feed is behind'

-- How many more rollouts may start now, and if none, why. A reader of whole groups cannot acknowledge part of one, so
-- its lag never stops a rollout that it is `owed`.
local function room(run, owed)
  if get(run, 'stop') or is_hopeless(run) then return 0, 'stopped' end
  if lag(run, 'completed') > number(run, 'lag_bytes') then return 0, 'the scorer is behind' end
  if not owed and lag(run, 'traces') > number(run, 'lag_bytes') then return 0, READER_BEHIND end
  local cap = number(run, 'max_live')
  if cap == 0 then return WINDOW, '' end
  local free = cap - call('SCARD', pool_key(get(run, 'pool')))
  return free, free > 0 and '' or 'limits.max_live is reached'
end

local function is_waiting(run, rollout)
  return state_of(run, rollout) == 'queued' and call('SISMEMBER', key(run, 'admitted'), rollout) == 0
end

local function pop_queued(run, list)
  while true do
    local rollout = call('LPOP', key(run, list))
    if not rollout or is_waiting(run, rollout) then return rollout end
  end
end

local function enqueue(run, rollout, push)
  call('SADD', key(run, 'admitted'), rollout)
  rq.enqueue(run, rollout, push)
end

-- Whether it would help to complete a group that a feed's reader may be holding part of.
local function is_owed(run, rollout)
  if call('SISMEMBER', key(run, 'begun'), group_of(rollout)) == 0 then return false end
  for _, feed in pairs(feed_groups(run)) do
    if feed.pending > 0 then return true end
  end
end

local function admit_owed(run)
  if call('HLEN', key(run, 'unwritten')) > 0 then return end
  for _, group in ipairs(call('SRANDMEMBER', key(run, 'begun'), WINDOW)) do
    for _, rollout in ipairs(is_owed(run, group .. '-0') and members(run, group) or {}) do
      if call('SCARD', key(run, 'admitted')) >= math.min(WINDOW, (room(run, true))) then return end
      if is_waiting(run, rollout) then enqueue(run, rollout, 'RPUSH') end
    end
  end
end

local function admit(run)
  local free, why = room(run)
  if why == READER_BEHIND then return admit_owed(run) end
  for _ = 1, math.min(WINDOW, free) - call('SCARD', key(run, 'admitted')) do
    local rollout = pop_queued(run, 'backlog')
    if not rollout then break end
    enqueue(run, rollout, 'RPUSH')
  end
end

local function withdraw(run, rollout)
  rq.remove(run, rollout)
  call('SREM', key(run, 'admitted'), rollout)
  call('LPUSH', key(run, 'backlog'), rollout)
end

local function withdraw_all(run)
  for _, rollout in ipairs(call('SMEMBERS', key(run, 'admitted'))) do withdraw(run, rollout) end
end

local function cancel_queued(run, rollout)
  if call('SREM', key(run, 'admitted'), rollout) == 1 then rq.remove(run, rollout) end
  complete(run, rollout, '', 'cancelled')
end

-- Puts back the jobs that left the queue without starting, as after `rq empty`.
local function restore_window(run)
  local queue = rq.queue_key(get(run, 'queue'))
  for _, rollout in ipairs(call('SMEMBERS', key(run, 'admitted'))) do
    if not call('LPOS', queue, rq.job_id(run, rollout)) then rq.enqueue(run, rollout, 'RPUSH') end
  end
end

-- Gives a stopped run's waiting rollouts their results, a batch at a time.
local function cancel_waiting(run, count)
  if not get(run, 'stop') and is_hopeless(run) and number(run, 'running') == 0 and number(run, 'queued') > 0 then
    set(run, 'stop', 'Stopped early, since every rollout failed in the same way: ' .. get(run, 'fatal_message'))
  end
  if not get(run, 'stop') then return end
  withdraw_all(run)
  for _ = 1, count - number(run, 'unscored') do
    local rollout = pop_queued(run, 'suspects') or pop_queued(run, 'backlog')
    if not rollout then break end
    complete(run, rollout, '', 'cancelled')
  end
end
