-- Fed runs: a program adds groups while the run goes on, possibly for days. To bound memory, each group's state is
-- deleted once the group is on disk. The transitions are called by ProducerClient, for a training program's Run.

local BYTES_PER_REMEMBERED_ID = 256

-- Deletes a fed run's group if all its results are on disk. The most recent ids stay in `past`, so that submitting such
-- a group again adds nothing.
local function forget_if_written(run, group)
  if not get(run, 'fed') or not state_of(run, group .. '-0') or not is_settled(run, group) then return end
  local rollouts = members(run, group)
  for _, rollout in ipairs(rollouts) do
    if call('HEXISTS', key(run, 'unwritten'), rollout) == 1 then return end
  end
  for _, rollout in ipairs(rollouts) do
    call('HDEL', key(run, 'state'), rollout)
    drop_notes(run, rollout, 'attempt', 'seq', 'spent', 'reruns', 'errors', 'finished', 'revision', 'cancel')
  end
  call('HDEL', key(run, 'tasks'), group)
  call('ZADD', key(run, 'past'), add(run, 'forgotten', 1), group)
  call('ZREMRANGEBYRANK', key(run, 'past'), 0, -1 - math.ceil(number(run, 'tail_bytes') / BYTES_PER_REMEMBERED_ID))
end

-- Queues the rollouts of one group (ProducerClient.add_group). Returns 'added', 'known' if the run has seen the group's
-- id, or the reason why the run accepts no more groups.
function transitions.add_group(a)
  local run = a.run
  if get(run, 'uid') ~= a.uid then return 'It has been replaced or deleted.' end
  if state_of(run, a.group .. '-0') or call('ZSCORE', key(run, 'past'), a.group) then return 'known' end
  if get(run, 'stop') or not get(run, 'taking') then return get(run, 'stop') or 'It is closed.' end
  if get(run, 'halt') then return 'It has stopped. ' .. get(run, 'halt') end
  call('HSET', key(run, 'tasks'), a.group, next_payload())
  for _, rollout in ipairs(members(run, a.group)) do
    set_state(run, rollout, 'queued')
    call('RPUSH', key(run, 'backlog'), rollout)
  end
  set(run, 'total', number(run, 'submitted'))
  if a.policy_version then set(run, 'policy_version', a.policy_version) end
  admit(run)
  return 'added'
end

-- Cancels a group (ProducerClient.cancel_group). Its queued rollouts go straight to the scorer as cancelled. Its
-- running rollouts are flagged, and their workers learn of that when they next renew their leases.
function transitions.cancel_group(a)
  proceed_when_full()
  local run = a.run
  for _, rollout in ipairs(get(run, 'uid') == a.uid and members(run, a.group) or {}) do
    local state = state_of(run, rollout)
    if state == 'running' then set_note(run, rollout, 'cancel', 1) end
    if state == 'queued' then cancel_queued(run, rollout) end
  end
end

-- Makes the run accept no more groups (ProducerClient.close). Groups that were already added still run.
function transitions.close_run(a)
  proceed_when_full()
  if get(a.run, 'uid') == a.uid then unset(a.run, 'taking') end
end
