-- From `completed` to `traces`. The first scorer to publish an entry's result wins; a second changes nothing.

local SCORERS = 'scorer'
local DELIVERIES_TO_ISOLATE = 2
local MAX_DELIVERIES = 5
local CANCEL_BATCH = 256
local BATCH_BYTES = 16 * 2 ^ 20

-- Returns a Job's fields, the trace, the stop condition where there is no trace, and why the run was stopped.
local function describe_entry(run, entry, deliveries)
  local fields = as_table(entry[2])
  if not fields.rollout or state_of(run, fields.rollout) ~= 'completed' then
    local acknowledged = call('XACK', key(run, 'completed'), SCORERS, entry[1])
    if fields.rollout then add(run, 'unscored', -acknowledged) end
    return
  end
  local trace, stop = fields.trace or '', fields.stop or 'error'
  if deliveries >= MAX_DELIVERIES then
    trace, stop = '', 'error'
    keep_error(run, fields.rollout, cjson.encode({
      type = 'ScorerLost', stage = 'scoring', message = deliveries .. ' scorers died while they held this trace'}))
  end
  return {describe_job(run, fields.rollout, entry[1], true), trace, stop, get(run, 'stop') or ''}
end

-- Returns whether the entry must be scored alone, and the entries: first those that a dead scorer left.
function transitions.take_completed(a)
  proceed_when_full()
  local runs, taken, bytes = open_runs(a.only), {}, 0
  local function claim(run, pending)
    local entry = call('XCLAIM', key(run, 'completed'), SCORERS, a.worker, a.lease, pending[1])[1]
    return entry and describe_entry(run, entry, pending[4]) or nil
  end
  local function keep(entry)
    taken[#taken + 1] = entry
    if entry then bytes = bytes + #entry[2] + #entry[1][8] end
  end
  local function has_room() return #taken < a.count and bytes < BATCH_BYTES end

  if not leases_are_spared(a.lease) then
    for _, run in ipairs(runs) do
      for _, pending in ipairs(call('XPENDING', key(run, 'completed'), SCORERS, 'IDLE', a.lease, '-', '+', a.count)) do
        if pending[4] < DELIVERIES_TO_ISOLATE then
          if has_room() then keep(claim(run, pending)) end
        elseif a.idle and #taken == 0 then
          return {1, {claim(run, pending)}}
        else
          return {0, taken}
        end
      end
    end
  end
  for _, run in ipairs(runs) do cancel_waiting(run, CANCEL_BATCH) end
  -- One entry from each run in turn, starting at a different run each time.
  local turn = a.turn
  while #runs > 0 and has_room() do
    local i = turn % #runs + 1
    local reply = call('XREADGROUP', 'GROUP', SCORERS, a.worker, 'COUNT', 1, 'STREAMS', key(runs[i], 'completed'), '>')
    if reply then keep(describe_entry(runs[i], reply[1][2][1], 0)) else table.remove(runs, i) end
    turn = turn + 1
  end
  return {0, taken}
end

-- With `release`, the entries look long abandoned and never delivered, so that the next scorer takes them at once.
function transitions.renew_completed(a)
  proceed_when_full()
  for _, job in ipairs(a.jobs) do
    if get(job.run, 'uid') == job.uid then
      local claim = {'XCLAIM', key(job.run, 'completed'), SCORERS, a.worker, 0, job.token, 'JUSTID'}
      if a.release then
        for _, word in ipairs({'IDLE', 10 ^ 9, 'RETRYCOUNT', 0}) do claim[#claim + 1] = word end
      end
      call(unpack(claim))
    end
  end
end

-- Only a rollout that may run again needs its task and its history.
local function forget_scored(run, rollout)
  drop_notes(run, rollout, 'attempt', 'seq', 'spent', 'errors', 'rescore')
  local group = group_of(rollout)
  for index = number(run, 'rollouts') - 1, 0, -1 do
    if state_of(run, group .. '-' .. index) ~= 'scored' then return end
  end
  call('HDEL', key(run, 'tasks'), group)
end

local function record_result(run, rollout, result, trace)
  set_state(run, rollout, result.status)
  if result.status == 'scored' then return forget_scored(run, rollout) end
  set_note(run, rollout, 'errors', result.errors)
  if result.rescore then set_note(run, rollout, 'rescore', trace) else drop_notes(run, rollout, 'rescore') end
end

local function publish_result(result, trace)
  local run, rollout = result.run, result.rollout
  if get(run, 'uid') ~= result.uid or call('XACK', key(run, 'completed'), SCORERS, result.token) == 0 then return end
  add(run, 'unscored', -1)
  if state_of(run, rollout) ~= 'completed' then return end
  local id = append(run, 'traces', #trace, 'rollout', rollout, 'revision', revision_of(run, rollout),
    'group', group_of(rollout), 'group_size', result.group_size, 'seat', result.seat, 'seats', result.seats,
    'policy_version', result.policy_version, 'status', result.status, 'reward', result.reward, 'trace', trace)
  set(run, 'traces_last', id)
  call('HSET', key(run, 'unwritten'), rollout, id)
  if result.reward ~= '' then
    set(run, 'reward_sum', number(run, 'reward_sum') + tonumber(result.reward))
    add(run, 'rewarded', 1)
  end
  announce(run, rollout, 'rollout.scored', result.outcome)
  record_result(run, rollout, result, trace)
end

function transitions.publish_results(a)
  proceed_when_full()
  local runs = {}
  for _, result in ipairs(a.results) do
    publish_result(result, next_payload())
    if get(result.run, 'uid') == result.uid then runs[result.run] = true end
  end
  for run in pairs(runs) do trim_acknowledged(run, 'completed', 0) end
end
