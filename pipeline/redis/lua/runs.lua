-- Creates, fills, cancels, retries, deletes and inspects runs. This is the script's last file, so it ends by
-- calling the requested transition.

local function running_rollouts(run)
  local rollouts = {}
  for _, held in ipairs(call('SMEMBERS', pool_key(get(run, 'pool')))) do
    local owner, rollout = string.match(held, '(.*):(.*)')
    if owner == run and note(run, rollout, 'token') then rollouts[#rollouts + 1] = rollout end
  end
  return rollouts
end

-- Stores the run's settings. A resumed run may name another queue or pool, so this first takes its jobs out of the old
-- queue and moves its running rollouts to the new pool.
local function apply_settings(run, settings)
  local running = {}
  if get(run, 'uid') then
    if settings.queue ~= get(run, 'queue') then withdraw_all(run) end
    running = running_rollouts(run)
  end
  for _, rollout in ipairs(running) do
    join_pool(run .. ':' .. rollout, settings.pool)
    if settings.queue ~= get(run, 'queue') then rq.remove(run, rollout, note(run, rollout, 'token')) end
  end
  endpoint.declare_limits(run, true)
  for field, value in pairs(settings) do set(run, field, value) end
end

-- Creates the run, or reopens it with new settings, and creates its consumer groups (ProducerClient.open). Returns 1,
-- or 0 if a run with another uid has the name. `a.lost_home` is given for a run that Redis has lost: its folder, or ''.
function transitions.open_run(a)
  local run, spec = a.run, next_payload()
  if (get(run, 'uid') or a.settings.uid) ~= a.settings.uid then return 0 end
  local is_back = a.lost_home and not get(run, 'uid')
  apply_settings(run, a.settings)
  if sweep.of(run) then call('HSET', sweep.key(sweep.of(run)), '.cap', a.settings.max_cost) end
  note_answered(run, a.answered or {})
  raise_spend(run, a.spend)
  call('DEL', key(run, 'lost'))
  if is_back then
    set(run, 'was_lost', 1, 'unchecked', now, 'rolled_at', now)
    if a.lost_home ~= '' then set(run, 'home', a.lost_home) end
  end
  reopen(run)
  if a.settings.fed then join_as_client(run, a.client) end
  set(run, 'v', VERSION)
  if get(run, 'spec') ~= spec then
    set(run, 'spec', spec)
    add(run, 'spec_version', 1)
  end
  local function ensure_group(stream, group) redis.pcall('XGROUP', 'CREATE', key(run, stream), group, 0, 'MKSTREAM') end
  ensure_group('completed', SCORERS)
  ensure_group('traces', SINK)
  for _, feed in ipairs(a.feeds) do add_feed(run, feed) end
  for _, feed in ipairs(a.dropped_feeds) do remove_feed(run, feed) end
  return 1
end

local function queue_again(run, rollout, revision)
  set_note(run, rollout, 'revision', revision)
  drop_notes(run, rollout, 'spent', 'reruns')
  set_state(run, rollout, 'queued')
  call('RPUSH', key(run, 'backlog'), rollout)
end

-- Adds a batch of tasks and queues their new rollouts (ProducerClient.add_tasks). When the run has a folder, `a.stored`
-- holds the folder's results by rollout, which take precedence. Returns false if the run was cancelled or replaced in
-- the meantime. Otherwise returns how many rollouts were new, and those that were written but are not in `a.stored`.
-- A sink may have just written these, so they run again only if the producer then passes them in `a.missing`.
function transitions.add_tasks(a)
  local run, added, missing, has_changed = a.run, 0, {}, false
  if get(run, 'uid') ~= a.uid or get(run, 'cancel_requested') == '1' then return false end
  for _, task in ipairs(a.tasks) do
    local group, body, needed = task[1], next_payload(), false
    call('HSET', key(run, 'hashes'), group, task[2])
    for index = 0, number(run, 'rollouts') - 1 do
      local rollout = group .. '-' .. index
      local stored = a.stored and a.stored[rollout]
      if stored then
        has_changed = has_changed or rollback.is_outdated(run, rollout, stored)
        if rollback.wins(run, rollout, stored) then rollback.take_stored(run, rollout, stored) end
      elseif not state_of(run, rollout) then
        set_state(run, rollout, 'queued')
        call('RPUSH', key(run, 'backlog'), rollout)
        added = added + 1
      elseif a.stored and is_written(run, rollout) then
        if a.missing[rollout] then queue_again(run, rollout, revision_of(run, rollout) + 1) end
        missing[#missing + 1] = not a.missing[rollout] and rollout or nil
      end
      local is_wanted = call('SREM', key(run, 'taskless'), rollout) == 1 and FINAL[state_of(run, rollout)]
      if is_wanted and state_of(run, rollout) ~= 'scored' then
        queue_again(run, rollout, revision_of(run, rollout) + 1)
      end
      needed = needed or state_of(run, rollout) ~= 'scored'
    end
    if needed then call('HSET', key(run, 'tasks'), group, body) end
  end
  -- A sink may have finished the run since it was opened.
  if get(run, 'done') and (has_changed or not has_all_results(run)) then reopen(run) end
  admit(run)
  return {added, missing}
end

-- Stops the run and cancels a first batch of its waiting rollouts (control.cancel_run). Scorers cancel the rest, in
-- `take_completed`. Session workers stop the running rollouts when they next renew their leases.
function transitions.cancel(a)
  proceed_when_full()
  if get(a.run, 'uid') ~= a.uid then return end
  call('DEL', key(a.run, 'taskless'))
  if get(a.run, 'done') then return end
  set(a.run, 'stop', 'The run was cancelled.', 'cancel_requested', 1, 'total', number(a.run, 'submitted'))
  clear_halt(a.run)
  unset(a.run, 'paused')
  cancel_waiting(a.run, CANCEL_BATCH)
end

-- Redoes the errored and cancelled rollouts among `a.rollouts` under a higher revision, and returns how many there were
-- (control.retry_run). If the agent had finished, the rollout is only scored again. The sink then reads its trace back
-- from disk: keeping such traces in Redis would fill it when scoring keeps failing.
function transitions.retry(a)
  local run, retried = a.run, 0
  if get(run, 'uid') ~= a.uid then return 0 end
  reopen(run)
  for _, rollout in ipairs(a.rollouts) do
    local state = state_of(run, rollout)
    if state == 'error' or state == 'cancelled' then
      retried = retried + 1
      announce(run, rollout, 'rollout.retried', cjson.encode({type = 'Retry', message = 'a retry was requested'}))
      if note(run, rollout, 'finished') then
        set_note(run, rollout, 'revision', revision_of(run, rollout) + 1)
        set_state(run, rollout, 'completed')
        call('SADD', key(run, 'rescore'), rollout)
      elseif has_task(run, rollout) then
        queue_again(run, rollout, revision_of(run, rollout) + 1)
      else
        call('SADD', key(run, 'taskless'), rollout)
      end
    end
  end
  admit(run)
  return retried
end

-- Deletes the run (ProducerClient.delete). Workers that are running its rollouts find their tokens gone, and stop.
function transitions.delete_run(a)
  proceed_when_full()
  if get(a.run, 'uid') ~= a.uid then return end
  withdraw_all(a.run)
  for _, rollout in ipairs(running_rollouts(a.run)) do release(a.run, rollout) end
  for _, rollout in ipairs(call('SMEMBERS', key(a.run, 'journaled'))) do drop_journal(a.run, rollout) end
  local its_sweep = sweep.of(a.run)
  for _, suffix in ipairs(SUFFIXES) do call('UNLINK', key(a.run, suffix)) end
  known[a.run], changed[a.run] = nil, true
  call('ZADD', rollback.DELETED, now, a.uid)
  call('ZREMRANGEBYRANK', rollback.DELETED, 0, -1 - rollback.KEEP_DELETED)
  call('SREM', RUNS, a.run)
  call('ZREM', OPEN, a.run)
  if not its_sweep then return end
  -- What the run spent goes on counting for as long as Redis has another run of its sweep.
  local other = sweep.runs(its_sweep)[1]
  if other then sweep.expire(other, KEEP_SECONDS) else call('DEL', sweep.key(its_sweep)) end
end

-- Deletes the run if nothing in it is still needed, and returns whether it did (control.forget_run).
function transitions.forget_run(a)
  local run = a.run
  if get(run, 'uid') ~= a.uid then return true end
  local is_over = get(run, 'done') or (get(run, 'parked') and number(run, 'completed') == 0)
  if not is_over or (is_served(run) and first_needed(run, 'traces')) then return false end
  transitions.delete_run(a)
  return true
end

-- Returns the run's RunStatus as JSON, or false if there is no such run (status.find_run).
function transitions.inspect(a)
  local run = a.run
  if not get(run, 'uid') then return false end
  local status = {
    name = run, uid = get(run, 'uid'), known_version = KNOWN_VERSIONS[get(run, 'v')] or false,
    done = get(run, 'done') == '1',
    closed = not call('ZSCORE', OPEN, run), unwritten = call('HLEN', key(run, 'unwritten')),
    fed = get(run, 'fed') == '1', taking = get(run, 'taking') == '1' and not get(run, 'stop'),
    holder = call('GET', key(run, 'holder')) or '', waiting_because = select(2, room(run)),
    paused = get(run, 'paused') == '1', parked = get(run, 'parked') == '1', spend = spend_of(run),
    held_because = (select(2, endpoint.room(run))), full_until = memory.describe(),
    unchecked = get(run, 'unchecked') and true or false,
    taskless = call('SCARD', key(run, 'taskless')), has_freed_errors = get(run, 'has_freed_errors') == '1',
  }
  for _, field in ipairs({'queue', 'stop', 'halt', 'home', 'last_written', 'sweep'}) do
    status[field] = get(run, field) or ''
  end
  for _, field in ipairs({
    'total', 'submitted', 'running', 'completed', 'scored', 'error', 'cancelled', 'reward_sum', 'rewarded',
    'results_usd', 'priced_results',
  }) do status[field] = number(run, field) end
  return cjson.encode(status)
end

-- Returns {rollout, attempt, worker} for each running rollout (live.list_running).
function transitions.list_running(a)
  local found = {}
  for i, rollout in ipairs(get(a.run, 'uid') and running_rollouts(a.run) or {}) do
    found[i] = {rollout, note(a.run, rollout, 'attempt'), note(a.run, rollout, 'worker')}
  end
  return found
end

-- Returns the rollout's state and its task, each '' if Redis does not have it (live.inspect_rollout).
function transitions.inspect_rollout(a)
  local state = state_of(a.run, a.rollout)
  return {state or '', state and call('HGET', key(a.run, 'tasks'), group_of(a.rollout)) or ''}
end

-- Returns the names of all runs, and unlists those whose keys have expired (status.list_runs).
function transitions.list_runs()
  local runs = {}
  for _, run in ipairs(call('SMEMBERS', RUNS)) do
    if get(run, 'uid') then runs[#runs + 1] = run else call('SREM', RUNS, run) end
  end
  return runs
end

local result = transitions[ARGV[1]](arguments)
for run in pairs(changed) do index.update(run, true) end
return result
