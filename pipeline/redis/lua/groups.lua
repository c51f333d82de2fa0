-- A run whose producer adds groups as it goes, and may do so for days. Redis forgets each group once it is on disk.

local BYTES_PER_REMEMBERED_ID = 256

local function forget_if_written(run, group)
  if not get(run, 'fed') or not state_of(run, group .. '-0') or not is_settled(run, group) then return end
  local rollouts = members(run, group)
  for _, rollout in ipairs(rollouts) do
    if call('HEXISTS', key(run, 'unwritten'), rollout) == 1 then return end
  end
  for _, rollout in ipairs(rollouts) do
    call('HDEL', key(run, 'state'), rollout)
    drop_notes(run, rollout, 'attempt', 'seq', 'spent', 'errors', 'finished', 'revision', 'cancel')
  end
  call('HDEL', key(run, 'tasks'), group)
  call('ZADD', key(run, 'past'), add(run, 'forgotten', 1), group)
  call('ZREMRANGEBYRANK', key(run, 'past'), 0, -1 - math.ceil(number(run, 'tail_bytes') / BYTES_PER_REMEMBERED_ID))
end

-- Returns 'added', 'known', or why the run takes no more.
function transitions.add_group(a)
  local run = a.run
  if get(run, 'uid') ~= a.uid then return 'It has been replaced or deleted.' end
  if state_of(run, a.group .. '-0') or call('ZSCORE', key(run, 'past'), a.group) then return 'known' end
  if get(run, 'stop') or not get(run, 'taking') then return get(run, 'stop') or 'It is closed.' end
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

function transitions.cancel_group(a)
  proceed_when_full()
  local run = a.run
  for _, rollout in ipairs(get(run, 'uid') == a.uid and members(run, a.group) or {}) do
    local state = state_of(run, rollout)
    if state == 'running' then set_note(run, rollout, 'cancel', 1) end
    if state == 'queued' then cancel_queued(run, rollout) end
  end
end

function transitions.close_run(a)
  proceed_when_full()
  if get(a.run, 'uid') == a.uid then unset(a.run, 'taking') end
end
