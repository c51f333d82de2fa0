-- Scoring: hands entries of `completed` to scorers, and appends their results to `traces`. Scorers call the
-- transitions, through ScorerClient. If two scorers publish a result for one entry, the first wins and the second
-- changes nothing.

local SCORERS = 'scorer'
local RESERVED = 1 -- entries of each run that a scorer may hold even when it is full
local CLAIM_BATCH = 256
local DELIVERIES_TO_SUSPECT = 2
local MAX_DELIVERIES = 5
local SPARE_DELIVERIES = 2
local CANCEL_BATCH = 256
local REPLY_SECONDS = 3600

-- Returns what a scorer needs for an entry: the Job's fields, the trace, the stop condition to use if there is no
-- trace, and why the run was stopped. If the rollout no longer awaits scoring, acknowledges the entry and returns nil.
--
-- After MAX_DELIVERIES, the last value is a ScorerLost error, to be added to the trace in place of scoring it. If even
-- that crashes scorers, the trace is dropped.
local function describe_entry(run, entry, deliveries)
  local fields = as_table(entry[2])
  if not fields.rollout or state_of(run, fields.rollout) ~= 'completed' then
    local acknowledged = call('XACK', key(run, 'completed'), SCORERS, entry[1])
    if fields.rollout then add(run, 'unscored', -acknowledged) end
    return
  end
  local trace = deliveries < MAX_DELIVERIES + SPARE_DELIVERIES and fields.trace or ''
  local lost = deliveries < MAX_DELIVERIES and '' or cjson.encode({
    type = 'ScorerLost', stage = 'scoring', message = deliveries .. ' scorers died while they held this trace'})
  local job = describe_job(run, fields.rollout, entry[1], true)
  return {job, trace, fields.stop or 'error', get(run, 'stop') or '', lost}
end

-- Hands a scorer entries to score (ScorerClient.take), starting with those that a dead scorer left. Returns the id of
-- the suspect among them, or '', and the entries. `a.held` counts, by run, the entries that the scorer already holds.
--
-- A suspect is an entry that several scorers held without publishing a result, so it may be what crashed them. As with
-- session workers, a scorer gets one suspect at a time.
function transitions.take_completed(a)
  proceed_when_full()
  local runs, taken, bytes, suspect = {}, {}, 0, ''
  for _, run in ipairs(a.only and open_runs(a.only) or index.next(index.UNSCORED)) do
    if not index.needs_scorer(run) then
      call('ZREM', index.UNSCORED, run)
    else
      index.put_back(index.UNSCORED, run, false)
      if is_served(run) and not awaits_check(run) then runs[#runs + 1] = run end
    end
  end
  local function keep(run, entry)
    if not entry then return end
    taken[#taken + 1] = entry
    a.held[run] = (a.held[run] or 0) + 1
    bytes = bytes + #entry[2] + #entry[1][8]
  end
  -- A run whose rewards hang can fill a scorer, so every run has a reserved slot beyond `a.count`.
  local function has_room(run) return bytes < BATCH_BYTES and (#taken < a.count or (a.held[run] or 0) < RESERVED) end

  -- A scorer's lease expires here: an entry that has been idle for longer than `a.lease` is claimed by this scorer.
  for _, run in ipairs(in_grace_period(a.lease) and {} or runs) do
    local stream = key(run, 'completed')
    for _, pending in ipairs(call('XPENDING', stream, SCORERS, 'IDLE', a.lease, '-', '+', CLAIM_BATCH)) do
      local suspected = pending[4] >= DELIVERIES_TO_SUSPECT
      if has_room(run) and (not suspected or (a.suspect and suspect == '')) then
        local entry = call('XCLAIM', stream, SCORERS, a.worker, a.lease, pending[1])[1]
        keep(run, entry and describe_entry(run, entry, pending[4]))
        if suspected then suspect = pending[1] end
      end
    end
  end
  for _, run in ipairs(runs) do cancel_waiting(run, CANCEL_BATCH) end
  -- Read one new entry from each run in turn. `a.turn` is random, so that no run is always first.
  local turn = a.turn
  while #runs > 0 do
    local i = turn % #runs + 1
    local is_full = not has_room(runs[i])
    local reply = not is_full
      and call('XREADGROUP', 'GROUP', SCORERS, a.worker, 'COUNT', 1, 'STREAMS', key(runs[i], 'completed'), '>')
    if is_full then index.put_back(index.UNSCORED, runs[i], true) end
    if reply then keep(runs[i], describe_entry(runs[i], reply[1][2][1], 0)) else table.remove(runs, i) end
    turn = turn + 1
  end
  return {suspect, taken}
end

-- Renews a scorer's leases by resetting its entries' idle time (ScorerClient.renew). With `a.release`, it gives them up
-- instead: it marks them as long idle and never delivered, so that the next scorer takes them at once.
function transitions.renew_completed(a)
  proceed_when_full()
  record_accounts(a)
  for _, job in ipairs(a.jobs) do
    if get(job.run, 'uid') == job.uid then
      local claim = {'XCLAIM', key(job.run, 'completed'), SCORERS, a.worker, 0, job.token, 'JUSTID'}
      if a.release then
        for _, word in ipairs({'IDLE', 10 ^ 9, 'RETRYCOUNT', 0}) do claim[#claim + 1] = word end
      end
      call(unpack(claim))
      changed[job.run] = a.release or changed[job.run]
    end
  end
end

-- Deletes a scored rollout's notes, and its task once the whole group is scored. Only a rollout that may run again
-- needs them.
local function forget_scored(run, rollout)
  drop_notes(run, rollout, 'attempt', 'seq', 'spent', 'reruns', 'errors', 'finished')
  -- The folder may yet turn out to have an error for it, whose retry needs the task.
  if get(run, 'unchecked') and not awaits_check(run) then return end
  local group = group_of(rollout)
  for index = size_of(run, group) - 1, 0, -1 do
    if state_of(run, group .. '-' .. index) ~= 'scored' then return end
  end
  call('HDEL', key(run, 'tasks'), group)
end

-- Sets the rollout's final state. For an error or a cancellation, it keeps the notes that `retry` needs.
local function record_result(run, rollout, result)
  set_state(run, rollout, result.status)
  call(is_settled(run, group_of(rollout)) and 'SREM' or 'SADD', key(run, 'begun'), group_of(rollout))
  if result.status == 'scored' then return forget_scored(run, rollout) end
  set_note(run, rollout, 'errors', result.errors)
  if result.finished then set_note(run, rollout, 'finished', 1) else drop_notes(run, rollout, 'finished') end
end

-- Queues a rollout again in place of publishing its error, if it has `retry_errors` left. Returns whether it did.
local function retry_error(run, rollout, result)
  local allowed = result.status == 'error' and tonumber(group_note(run, group_of(rollout), 'retry_errors'))
  if not allowed or get(run, 'stop') or note(run, rollout, 'cancel') then return false end
  if bump_note(run, rollout, 'errors_retried') > allowed then return false end
  set_note(run, rollout, 'errors', result.errors)
  drop_notes(run, rollout, 'spent', 'reruns')
  forget_sampled(run, rollout)
  requeue(run, rollout, string.match(result.errors, '([^\n]*)\n$'))
  push_backlog(run, rollout, 'LPUSH')
  return true
end

-- Gives a copy of the result to the client that awaits it, if there is one.
local function reply(run, rollout, traces)
  local client = group_note(run, group_of(rollout), 'client')
  if not client then return end
  call('XADD', replies_key(run, client), '*', 'traces', table.concat(traces, '\n'))
  call('EXPIRE', replies_key(run, client), REPLY_SECONDS)
end

local function count_reward(run, result)
  if result.seats[1].reward == '' then return end
  set(run, 'reward_sum', number(run, 'reward_sum') + tonumber(result.seats[1].reward))
  add(run, 'rewarded', 1)
end

-- Appends one rollout's result to `traces`, as consecutive entries, one for each seat.
local function append_result(run, rollout, result, traces)
  local id
  reply(run, rollout, traces)
  for i, seat in ipairs(result.seats) do
    id = append(run, 'traces', #traces[i], 'rollout', rollout, 'revision', revision_of(run, rollout),
      'group', group_of(rollout), 'group_size', result.group_size, 'seat', seat.name, 'seats', #result.seats,
      'policy_version', result.policy_version, 'status', result.status, 'reward', seat.reward, 'trace', traces[i])
  end
  set(run, 'traces_last', id)
  call('HSET', key(run, 'unwritten'), rollout, id)
  count_reward(run, result)
end

-- It does nothing if another scorer has already acknowledged the entry of `completed`.
local function publish_result(result, traces)
  local run, rollout = result.run, result.rollout
  if call('XACK', key(run, 'completed'), SCORERS, result.token) == 0 then return end
  add(run, 'unscored', -1)
  if state_of(run, rollout) ~= 'completed' or retry_error(run, rollout, result) then return end
  append_result(run, rollout, result, traces)
  if result.usd then
    set(run, 'results_usd', number(run, 'results_usd') + result.usd)
    add(run, 'priced_results', 1)
  end
  announce(run, rollout, 'rollout.scored', result.outcome)
  record_result(run, rollout, result)
end

-- Publishes a batch of results, and trims `completed` (ScorerClient.publish). Returns the runs whose results must be
-- sent again later, because the folder may already have others for those rollouts.
function transitions.publish_results(a)
  proceed_when_full()
  record_accounts(a)
  local runs, deferred = {}, {}
  for _, result in ipairs(a.results) do
    local traces = {}
    for i = 1, #result.seats do traces[i] = next_payload() end
    if get(result.run, 'uid') == result.uid and awaits_check(result.run) then
      deferred[#deferred + 1] = result.run
    elseif get(result.run, 'uid') == result.uid then
      publish_result(result, traces)
      runs[result.run] = true
    end
  end
  for run in pairs(runs) do trim_acknowledged(run, 'completed', 0) end
  return deferred
end
