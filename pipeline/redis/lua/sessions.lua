-- An attempt at a rollout: starting it, renewing its lease, and ending it by a commit, a hand-back or lease expiry
-- (`expire`). Session workers call the transitions, through SessionClient.
--
-- Each attempt gets a random fencing token. A worker can change a rollout only with the current token, so a worker that
-- has lost its lease cannot disturb the next attempt.

local FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY = 1000, 60000
local MAX_RERUNS = 20
-- After a run is halted, a rollout that makes no more model calls has this long to finish.
local HALT_GRACE = 30000

local function holds(job) return note(job.run, job.rollout, 'token') == job.token end

-- A pool is the set of running rollouts that count against `limits.max_live`. `held` is RUN:ROLLOUT.
local function leave_pool(held)
  call('SREM', pool_key(call('HGET', POOLS, held) or ''), held)
  call('HDEL', POOLS, held)
end

local function join_pool(held, pool)
  leave_pool(held)
  call('SADD', pool_key(pool), held)
  call('HSET', POOLS, held, pool)
end

-- Starts a new attempt for the worker `a.worker`. Returns {run, rollout, token}.
local function start(run, rollout, a)
  local place = call('HINCRBY', FLEET, 'starts', 1)
  local token = a.request .. '.' .. place
  bump_note(run, rollout, 'attempt')
  call('HSET', key(run, 'notes'), rollout .. ':token', token, rollout .. ':worker', a.worker, rollout .. ':seq', 0)
  set_state(run, rollout, 'running')
  call('SREM', key(run, 'admitted'), rollout)
  join_pool(run .. ':' .. rollout, get(run, 'pool'))
  call('ZADD', OPEN, place, run)
  endpoint.note_start(run)
  rq.start(run, rollout, a.worker, a.job)
  leases.add(a, run, rollout, token)
  announce(run, rollout, 'rollout.started', cjson.encode({worker = a.worker}))
  return {run, rollout, token}
end

-- Removes the current attempt's lease, pool slot, RQ job and token. The caller sets the rollout's next state.
local function release(run, rollout)
  local token, worker = notes(run, rollout, 'token', 'worker')
  leases.remove(worker, run, rollout, token)
  leave_pool(run .. ':' .. rollout)
  rq.remove(run, rollout, token)
  drop_notes(run, rollout, 'token', 'worker')
  forget_sampled(run, rollout)
end

local function retries_left(run, rollout)
  return number(run, 'max_retries') - (tonumber(note(run, rollout, 'spent')) or 0)
end

local function keep_error(run, rollout, error)
  set_note(run, rollout, 'errors', (note(run, rollout, 'errors') or '') .. error .. '\n')
end

-- Sets the rollout back to queued and returns true; the caller then puts it in a list or the RQ queue. If its group was
-- cancelled during the attempt, sends it to the scorer as cancelled instead, and returns false.
local function requeue(run, rollout, reason)
  if note(run, rollout, 'cancel') then
    complete(run, rollout, '', 'cancelled')
    return false
  end
  set_state(run, rollout, 'queued')
  announce(run, rollout, 'rollout.retried', reason)
  return true
end

-- Lease expiry: ends an attempt whose worker did not renew its lease in time. It records a WorkerLost error, then
-- queues the rollout again, or fails it if it has no retries left. `transitions.heartbeat`, in fleet.lua, calls this.
local function expire(run, rollout)
  local error = cjson.encode({
    type = 'WorkerLost', stage = 'session', attempt = tonumber(note(run, rollout, 'attempt')),
    message = 'worker ' .. note(run, rollout, 'worker') .. ' died, froze or lost Redis while it held this rollout',
  })
  release(run, rollout)
  keep_error(run, rollout, error)
  if retries_left(run, rollout) <= 0 then return complete(run, rollout, '', 'error') end
  bump_note(run, rollout, 'spent')
  if not requeue(run, rollout, error) then return end
  if retries_left(run, rollout) > 0 then return enqueue(run, rollout, 'LPUSH') end
  -- The next attempt is the last, and this rollout may be what crashed its worker. Each worker starts such suspects one
  -- at a time, so that another crash does not fail them all.
  call('RPUSH', key(run, 'suspects'), rollout)
end

-- Starts one suspect (see `expire`) from the first run that has one and has room for it.
local function take_suspect(a, runs)
  for _, run in ipairs(runs) do
    local rollout = room(run) > 0 and pop_queued(run, 'suspects')
    if rollout then
      rq.enqueue(run, rollout, 'LPUSH')
      return start(run, rollout, a)
    end
  end
end

-- Starts the RQ job `id` and returns {run, rollout, token}. Returns nil if the job cannot start:
-- - A job of a run that this worker does not serve stays in the queue, and a second value is then true.
-- - Another program's job, or a job of a deleted or replaced run, is marked as failed.
-- - A job whose rollout is no longer queued, or whose run has moved to another queue, is removed.
-- - A job whose run has no room goes back to the backlog.
local function take_job(a, id)
  local run, uid, rollout = rq.parse(id)
  if not run or get(run, 'uid') ~= uid then return rq.refuse(a.queue, id) end
  if not is_served(run) then return nil, true end
  if get(run, 'queue') ~= a.queue then
    call('LREM', rq.queue_key(a.queue), 1, id)
  elseif state_of(run, rollout) ~= 'queued' then
    call('LREM', rq.queue_key(a.queue), 1, id)
    if call('SREM', key(run, 'admitted'), rollout) == 1 then rq.remove(run, rollout) end
    changed[run] = true
  elseif room(run) <= 0 and room(run, is_awaited_by_feed(run, rollout)) <= 0 then
    withdraw(run, rollout)
  else
    local started = start(run, rollout, a)
    admit(run)
    return started
  end
end

-- Starts jobs from the front of the queue, until `jobs` has `a.count`.
local function take_first(a, jobs)
  local skipped = 0
  while #jobs < a.count do
    local id = call('LINDEX', rq.queue_key(a.queue), skipped)
    if not id then return end
    local job, stays = take_job(a, id)
    jobs[#jobs + 1], skipped = job, skipped + (stays and 1 or 0)
  end
end

-- The same for a worker that serves only `runs`. Their jobs may be far back, among those of others.
local function take_own(a, jobs, runs)
  repeat
    local ids, places, before = {}, {}, #jobs
    for _, run in ipairs(runs) do
      for _, rollout in ipairs(call('SMEMBERS', key(run, 'admitted'))) do
        local id = rq.job_id(run, rollout)
        places[id] = call('LPOS', rq.queue_key(a.queue), id)
        ids[#ids + 1] = places[id] and id or nil
      end
    end
    table.sort(ids, function(left, right) return places[left] < places[right] end)
    for _, id in ipairs(ids) do
      if #jobs >= a.count then break end
      -- Starting a job may have withdrawn others of its run.
      jobs[#jobs + 1] = call('LPOS', rq.queue_key(a.queue), id) and take_job(a, id) or nil
    end
  until #jobs >= a.count or #jobs == before
end

local function take_new(a)
  local runs = {}
  for _, run in ipairs(a.only and open_runs(a.only) or {}) do
    if get(run, 'queue') == a.queue and number(run, 'queued') > 0 then runs[#runs + 1] = run end
  end
  local waiting = a.only and #runs or call('EXISTS', rq.queue_key(a.queue), index.lines_key(a.queue))
  if waiting == 0 and not a.job then return {suspect = '', jobs = {}} end
  -- This write changes nothing, but a full Redis refuses it, and so no new rollout starts (see `proceed_when_full`).
  call('HINCRBY', FLEET, 'starts', 0)
  if a.job then return {suspect = '', jobs = {(take_job(a, a.job))}} end
  for _, run in ipairs(runs) do admit(run) end
  runs = a.only and runs or index.admit_waiting(a.queue)
  local suspect = a.suspect and take_suspect(a, runs) or nil
  local jobs = {suspect}
  if a.only then take_own(a, jobs, runs) else take_first(a, jobs) end
  return {suspect = suspect and suspect[2] or '', jobs = jobs}
end

-- Dequeues and starts up to `a.count` jobs, or only the job `a.job` for a plain `rq worker` (SessionClient.take).
-- Returns the id of the suspect among them, or '', and the jobs. The result is saved, so that a request that is sent
-- again after a lost reply gets the same jobs.
function transitions.take(a)
  local remembered = call('GET', taken_key(a.worker))
  local taken = remembered and cjson.decode(remembered)
  if not taken or taken.request ~= a.request then
    taken = take_new(a)
    taken.request = a.request
    if #taken.jobs > 0 then
      call('SET', taken_key(a.worker), cjson.encode(taken), 'PX', 2 * a.lease)
      leases.extend(a.worker, a.lease)
    end
  end
  local jobs = {}
  for _, job in ipairs(taken.jobs) do
    if note(job[1], job[2], 'token') == job[3] then
      jobs[#jobs + 1] = describe_job(job[1], job[2], job[3], true)
      table.insert(jobs[#jobs], may_pack(job[1], group_of(job[2])) and 1 or 0)
    end
  end
  return {taken.suspect, jobs}
end

-- Returns what a worker should do with all its attempts of the run: 'cancelled', 'handed_back' or nil.
local function verdict_on(run)
  return get(run, 'stop') and 'cancelled'
    or get(run, 'halt') and now > number(run, 'halted_at') + HALT_GRACE and 'handed_back' or nil
end

-- Renews a worker's lease (SessionClient.renew). Returns 0, and renews nothing, if the worker must list its attempts
-- with `renew_each`: their checksum `a.sum` is not Redis's, or one of their runs, `a.runs`, has news for them.
function transitions.renew(a)
  proceed_when_full()
  local has_news = false
  for _, run in ipairs(a.runs) do
    if is_served(run) then stop_stale(run) end
    has_news = has_news or verdict_on(run) or sweep.sessions_to_free(run) > 0
  end
  if has_news or not leases.agrees(a) then return 0 end
  leases.extend(a.worker, a.lease)
  leases.show_in_rq(a)
  return 1
end

-- Renews a worker's lease, which from now on covers the attempts `a.jobs`, and those of the requests in the set
-- `a.later_takes` (SessionClient.renew). Returns, for each job, 'held', 'cancelled' if the worker should stop the
-- agent, 'handed_back' if it should hand the job back, or 'lost' if the job's token is no longer current.
function transitions.renew_each(a)
  proceed_when_full()
  local verdicts, to_free, listed = {}, {}, {}
  for _, job in ipairs(a.jobs) do listed[job.run .. ':' .. job.rollout .. ':' .. job.token] = true end
  local covered = leases.split(a.worker, function(held, token)
    return listed[held .. ':' .. token] or a.later_takes[string.match(token, '^%x+')]
  end)
  leases.extend(a.worker, a.lease)
  for i, job in ipairs(a.jobs) do
    to_free[job.run] = to_free[job.run] or sweep.sessions_to_free(job.run)
    verdicts[i] = 'lost'
    local is_covered = covered[job.run .. ':' .. job.rollout] == job.token
    if is_covered or holds(job) then
      if not is_covered then leases.add(a, job.run, job.rollout, job.token) end
      verdicts[i] = note(job.run, job.rollout, 'cancel') and 'cancelled' or verdict_on(job.run) or 'held'
      -- An attempt that has had no answer from its model loses nothing that was paid for.
      if verdicts[i] == 'held' and job.is_unanswered and to_free[job.run] > 0 then
        verdicts[i], to_free[job.run] = 'handed_back', to_free[job.run] - 1
      end
    end
  end
  leases.show_in_rq(a)
  return verdicts
end

-- Returns the groups of the run's next rollouts to start, in order, and changes nothing (SessionClient.coming_groups).
function transitions.coming_groups(a)
  if get(a.run, 'uid') ~= a.uid or get(a.run, 'stop') then return {} end
  local groups = call('SMEMBERS', key(a.run, 'admitted'))
  for _, rollout in ipairs(call('ZRANGE', key(a.run, 'ranked'), 0, a.count - 1)) do groups[#groups + 1] = rollout end
  for _, rollout in ipairs(call('LRANGE', key(a.run, 'backlog'), 0, a.count - 1)) do groups[#groups + 1] = rollout end
  for i, rollout in ipairs(groups) do groups[i] = group_of(rollout) end
  return groups
end

-- Adds entries to the rollout's journal, unless the attempt's token is stale (SessionClient.keep_calls).
function transitions.keep_calls(a)
  proceed_when_full()
  record_accounts(a)
  if not holds(a) then return end
  if not get(a.run, 'has_journals') then set(a.run, 'has_journals', 1) end
  call('SADD', key(a.run, 'journaled'), a.rollout)
  for _, digest in ipairs(a.digests) do call('HSET', journal_key(a.run, a.rollout), digest, next_payload()) end
end

-- Returns whether an attempt that failed with the remedy 'rerun' runs again without using a retry. There is a bound,
-- because an agent may be too impatient for every wait at a limit.
local function is_rerun_free(run, rollout)
  if get(run, 'halt') or get(run, 'paused') then return true end
  return bump_note(run, rollout, 'reruns') <= MAX_RERUNS
end

-- Ends an attempt (SessionClient.commit). The trace goes to the scorer, unless the attempt failed and the rollout runs
-- again. Returns 'completed', 'retried', or 'fenced' if the token is stale.
function transitions.commit(a)
  proceed_when_full()
  local run, rollout, trace = a.run, a.rollout, next_payload()
  record_accounts(a)
  if not publish(a) then return 'fenced' end
  rq.count(note(run, rollout, 'worker'), not a.error)
  release(run, rollout)
  if sweep.of(run) then
    if a.error then set(run, 'failing', 1) else unset(run, 'failing') end
  end
  if a.remedy == 'halt' then halt(run, a.message) end
  if a.remedy == 'halt' or a.remedy == 'rerun' and is_rerun_free(run, rollout) then
    if not requeue(run, rollout, a.error) then return 'completed' end
    push_backlog(run, rollout, 'LPUSH')
    return 'retried'
  end
  if (a.remedy == 'retry' or a.remedy == 'rerun') and retries_left(run, rollout) > 0 then
    local spent = bump_note(run, rollout, 'spent')
    keep_error(run, rollout, a.error)
    if not requeue(run, rollout, a.error) then return 'completed' end
    -- The wait gives whatever failed time to recover.
    delay(run, rollout, math.min(FIRST_RETRY_DELAY * 2 ^ (spent - 1), LONGEST_RETRY_DELAY))
    return 'retried'
  end
  if a.remedy == 'stop' then
    add(run, 'fatal', 1)
    set(run, 'fatal_message', a.message)
  else
    add(run, 'viable', 1)
    if a.likeness then count_alike(run, rollout, a.likeness, a.message) end
  end
  note_sampled(a)
  announce(run, rollout, 'rollout.completed', a.outcome)
  complete(run, rollout, trace, '')
  return 'completed'
end

-- Puts a running rollout back at the front of the queue, without using up a retry. A worker calls this when it shuts
-- down, or when the run is halted (SessionClient.hand_back).
function transitions.hand_back(a)
  proceed_when_full()
  record_accounts(a)
  if not publish(a) then return end
  release(a.run, a.rollout)
  local _, held, is_outage = endpoint.room(a.run)
  local why = get(a.run, 'halt') or is_outage and sweep.of(a.run) and held or 'the worker was told to stop'
  local reason = cjson.encode({type = 'HandedBack', message = why})
  if requeue(a.run, a.rollout, reason) then enqueue(a.run, a.rollout, 'LPUSH') end
end
