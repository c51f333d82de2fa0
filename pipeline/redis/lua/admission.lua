-- Admission: moves rollouts from a run's backlog into the RQ queue, and holds back a run that is stopped, paused,
-- lagging, at its cap, or waiting for an endpoint. A run that shares the queue has one job in it, and adds the next at
-- the back, so runs take turns whatever their size. This file has no transition of its own.

local WINDOW = 8 -- the most jobs that a run has in the queue
local FATAL_ERRORS_TO_STOP = 5
local ALIKE_TASKS_TO_STOP = 3

-- Returns whether enough rollouts have ended with an error that a retry cannot fix, such as a bad key, and none has
-- ended in any other way. `transitions.commit` counts the first kind in `fatal` and the rest in `viable`.
local function only_fatal_errors(run)
  return number(run, 'fatal') >= FATAL_ERRORS_TO_STOP and number(run, 'viable') == 0
end

-- Counts a rollout that failed on its first model call (see likeness.py), and that `viable` already counts. One such
-- failure may be its task's fault. But if every rollout so far failed alike, over several tasks, the set-up is at
-- fault, so they are moved to `fatal`.
local function count_alike(run, rollout, likeness, message)
  if (get(run, 'likeness') or likeness) ~= likeness or number(run, 'scored') > 0 then return end
  local alike = add(run, 'alike', 1)
  if alike ~= number(run, 'viable') then return end
  local tasks, group = cjson.decode(get(run, 'alike_tasks') or '[]'), group_of(rollout)
  local is_new = #tasks < ALIKE_TASKS_TO_STOP
  for _, known_group in ipairs(tasks) do is_new = is_new and known_group ~= group end
  if is_new then tasks[#tasks + 1] = group end
  set(run, 'likeness', likeness, 'alike_tasks', cjson.encode(tasks))
  -- A fed run may get more tasks at any time. Any other run may have fewer tasks than are asked for here.
  local has_all = get(run, 'fed') ~= '1' and #tasks * number(run, 'rollouts') >= number(run, 'total')
  if #tasks < ALIKE_TASKS_TO_STOP and not has_all then return end
  add(run, 'fatal', alike)
  set(run, 'fatal_message', message)
  unset(run, 'viable', 'alike')
end

local HELD = {reader = 'the sink or a feed is behind', calls = 'calls are held', pool = 'limits.max_live is reached'}

-- Returns how many more rollouts may start now and, if none may, the reason.
--
-- A lagging feed pauses new rollouts, except those that complete a group it has partly read (`for_feed`). It
-- acknowledges only whole groups, so pausing those would deadlock.
local function room(run, for_feed)
  if get(run, 'stop') or get(run, 'halt') or only_fatal_errors(run) then return 0, 'stopped' end
  if get(run, 'paused') then return 0, HELD.calls end
  if awaits_check(run) then return 0, 'Redis has restarted or failed over, and a sink must check the results' end
  local most = math.min(WINDOW, (endpoint.room(run)))
  if most <= 0 then return 0, HELD.calls end
  if sweep.must_give_way(run) then return 0, 'its attempts are failing, so the rest of its sweep goes first' end
  if lag(run, 'completed') > number(run, 'lag_bytes') then return 0, 'the scorer is behind' end
  if not for_feed and lag(run, 'traces') > number(run, 'lag_bytes') then return 0, HELD.reader end
  local cap = number(run, 'max_live')
  if cap == 0 then return most, '' end
  local free = cap - call('SCARD', pool_key(get(run, 'pool')))
  return math.min(free, most), free > 0 and '' or HELD.pool
end

local function is_waiting(run, rollout)
  return state_of(run, rollout) == 'queued' and call('SISMEMBER', key(run, 'admitted'), rollout) == 0
end

-- Pops the next waiting rollout from the list. It discards entries that were admitted or cancelled since they joined.
local function pop_queued(run, list)
  while true do
    local rollout = call('LPOP', key(run, list))
    if not rollout or is_waiting(run, rollout) then return rollout end
  end
end

local function priority_of(run, group)
  return get(run, 'has_priorities') and tonumber(note(run, group, 'priority')) or 0
end

-- Returns whether the group should start before a rollout that is already in the RQ queue.
local function outranks_window(run, group)
  for _, rollout in ipairs(get(run, 'has_priorities') and call('SMEMBERS', key(run, 'admitted')) or {}) do
    if priority_of(run, group_of(rollout)) < priority_of(run, group) then return true end
  end
end

-- Adds the rollout to the backlog, among those of its priority: at the back with 'RPUSH', or at the front with 'LPUSH'.
local function push_backlog(run, rollout, push)
  local priority = priority_of(run, group_of(rollout))
  if priority == 0 then return call(push, key(run, 'backlog'), rollout) end
  local place = add(run, 'places', 1) * (push == 'LPUSH' and -1 or 1)
  call('ZADD', key(run, 'ranked'), string.format('%.0f', place - priority * 2 ^ 40), rollout)
end

local function pop_ranked(run, highest_score)
  while get(run, 'has_priorities') do
    local rollout = call('ZRANGEBYSCORE', key(run, 'ranked'), '-inf', highest_score, 'LIMIT', 0, 1)[1]
    if not rollout then return end
    call('ZREM', key(run, 'ranked'), rollout)
    if is_waiting(run, rollout) then return rollout end
  end
end

-- Pops the waiting rollout of the highest priority. Those above 0 have a negative score in `ranked`.
local function pop_backlog(run) return pop_ranked(run, 0) or pop_queued(run, 'backlog') or pop_ranked(run, '+inf') end

-- Puts the rollout's job in the RQ queue. `push` is 'RPUSH' for the back of the queue, or 'LPUSH' for the front.
local function enqueue(run, rollout, push)
  call('SADD', key(run, 'admitted'), rollout)
  rq.enqueue(run, rollout, push)
end

-- Returns whether a feed may be waiting for this rollout: its group has some results already, and a feed has read
-- entries that it has not acknowledged.
local function is_awaited_by_feed(run, rollout)
  if call('SISMEMBER', key(run, 'begun'), group_of(rollout)) == 0 then return false end
  for _, feed in pairs(feed_groups(run)) do
    if feed.pending > 0 then return true end
  end
end

-- Admits only the rollouts that a feed may be waiting for. It admits none while the sink has results to write, because
-- the sink may be the reader that lags.
local function admit_for_feeds(run)
  if call('HLEN', key(run, 'unwritten')) > 0 then return end
  for _, group in ipairs(call('SRANDMEMBER', key(run, 'begun'), WINDOW)) do
    for _, rollout in ipairs(is_awaited_by_feed(run, group .. '-0') and members(run, group) or {}) do
      if call('SCARD', key(run, 'admitted')) >= math.min(WINDOW, (room(run, true))) then return end
      if is_waiting(run, rollout) then enqueue(run, rollout, 'RPUSH') end
    end
  end
end

-- Makes a queued rollout wait `duration` milliseconds before it joins the back of the backlog.
local function delay(run, rollout, duration)
  call('ZADD', key(run, 'delayed'), now + duration, rollout)
  set(run, 'has_delayed', 1)
end

-- Moves the delayed rollouts that are due by `time` to the backlog.
local function end_delays(run, time)
  if not get(run, 'has_delayed') then return end
  for _, rollout in ipairs(call('ZRANGEBYSCORE', key(run, 'delayed'), 0, time, 'LIMIT', 0, 1000)) do
    call('ZREM', key(run, 'delayed'), rollout)
    push_backlog(run, rollout, 'RPUSH')
  end
  if call('EXISTS', key(run, 'delayed')) == 0 then unset(run, 'has_delayed') end
end

-- Moves an admitted rollout from the RQ queue back to the front of the backlog.
local function withdraw(run, rollout)
  rq.remove(run, rollout)
  call('SREM', key(run, 'admitted'), rollout)
  changed[run] = true
  push_backlog(run, rollout, 'LPUSH')
end

-- Withdraws the last in the queue first, so that they keep their order.
local function withdraw_all(run)
  local rollouts, places = call('SMEMBERS', key(run, 'admitted')), {}
  for _, rollout in ipairs(rollouts) do
    places[rollout] = call('LPOS', rq.queue_key(get(run, 'queue')), rq.job_id(run, rollout)) or -1
  end
  table.sort(rollouts, function(left, right) return places[left] > places[right] end)
  for _, rollout in ipairs(rollouts) do withdraw(run, rollout) end
end

-- Refills the run's window in the RQ queue, as far as `room` allows. Returns that room.
local function admit(run)
  end_delays(run, now)
  local free, why = room(run)
  if why == HELD.reader then admit_for_feeds(run) end
  if free <= 0 then return 0 end
  local admitted = call('SCARD', key(run, 'admitted'))
  local is_alone = call('LLEN', rq.queue_key(get(run, 'queue'))) <= admitted
  if admitted > 1 and not is_alone and not sweep.of(run) then
    withdraw_all(run)
    admitted = 0
  end
  for _ = 1, math.min(sweep.window(run, WINDOW) or is_alone and WINDOW or 1, free) - admitted do
    local rollout = pop_backlog(run)
    if not rollout then break end
    enqueue(run, rollout, 'RPUSH')
  end
  return free
end

local function has_task(run, rollout) return call('HEXISTS', key(run, 'tasks'), group_of(rollout)) == 1 end

local function cancel_queued(run, rollout)
  if call('SREM', key(run, 'admitted'), rollout) == 1 then rq.remove(run, rollout) end
  complete(run, rollout, '', 'cancelled')
end

-- Enqueues again any admitted job that left the RQ queue without starting, for example after `rq empty`.
local function restore_window(run)
  local queue = rq.queue_key(get(run, 'queue'))
  for _, rollout in ipairs(call('SMEMBERS', key(run, 'admitted'))) do
    if not call('LPOS', queue, rq.job_id(run, rollout)) then rq.enqueue(run, rollout, 'RPUSH') end
  end
end

-- Stops the run early if it has had only fatal errors. Then, if the run is stopped for any reason, sends its waiting
-- rollouts to the scorer as cancelled. It works in batches: it adds none once `count` entries await the scorer.
local function cancel_waiting(run, count)
  if not get(run, 'stop') and only_fatal_errors(run) and number(run, 'running') == 0 and number(run, 'queued') > 0 then
    set(run, 'stop', 'Stopped early, since every rollout failed in the same way: ' .. get(run, 'fatal_message'))
  end
  if not get(run, 'stop') then return end
  withdraw_all(run)
  end_delays(run, '+inf')
  for _ = 1, count - number(run, 'unscored') do
    local rollout = pop_queued(run, 'suspects') or pop_backlog(run)
    if not rollout then break end
    complete(run, rollout, '', 'cancelled')
  end
end

-- Makes a new, stopped, halted or finished run active, and cancels the expiry of its keys.
local function reopen(run)
  call('SADD', RUNS, run)
  call('ZADD', OPEN, 'NX', 0, run)
  unset(run, 'done', 'stop', 'fatal', 'viable', 'likeness', 'alike', 'alike_tasks')
  if get(run, 'halt') then add(run, 'resumes', 1) end
  clear_halt(run)
  set(run, 'unpriced_before', number(run, 'unpriced_calls'))
  enforce_cap(run)
  endpoint.declare_limits(run)
  sweep.cancel_expiry(run)
end
