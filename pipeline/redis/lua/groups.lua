-- Fed runs: a program adds groups while the run goes on, possibly for days. To bound memory, each group's state is
-- deleted once the group is on disk. The transitions are called by GroupsClient, for a training program's Run.

local BYTES_PER_REMEMBERED_ID = 256
local CLIENT_LEASE = 5000
local REPLACED = 'It has been replaced or deleted.'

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
    drop_notes(run, rollout, 'errors_retried')
    call('ZREM', key(run, 'sampled'), rollout)
  end
  drop_notes(run, group, 'size', 'priority', 'retry_errors', 'client')
  call('HDEL', key(run, 'tasks'), group)
  call('ZADD', key(run, 'past'), add(run, 'forgotten', 1), group)
  call('ZREMRANGEBYRANK', key(run, 'past'), 0, -1 - math.ceil(number(run, 'tail_bytes') / BYTES_PER_REMEMBERED_ID))
end

-- Makes the run take groups, and gives the client a lease. A run closes only when its last client has left.
local function join_as_client(run, client)
  set(run, 'taking', 1, 'total', number(run, 'submitted'))
  unset(run, 'left')
  set(run, 'client_seen_at', now)
  if client then call('ZADD', key(run, 'clients'), now + CLIENT_LEASE, client) end
end

-- Closes the run if a client has left it, and the others have left too or have died.
local function close_if_left(run)
  if not get(run, 'left') or not get(run, 'taking') then return end
  call('ZREMRANGEBYSCORE', key(run, 'clients'), 0, now)
  if call('EXISTS', key(run, 'clients')) == 0 then unset(run, 'taking') end
end

-- A client whose event loop was busy for a whole lease was taken for dead. If the run closed for that, it opens again.
local function renew_client(run, client)
  -- Its last renewal may arrive just after it has left.
  if get(run, 'last_to_leave') == client then return end
  set(run, 'client_seen_at', now)
  if get(run, 'taking') then return call('ZADD', key(run, 'clients'), now + CLIENT_LEASE, client) end
  if not get(run, 'left') or get(run, 'stop') or get(run, 'halt') then return end
  reopen(run)
  join_as_client(run, client)
end

-- Renews the client's lease, and deletes the replies that it has read (GroupsClient.renew). Returns why the results
-- that it awaits will not come, or '', and 1 if a reader that is behind keeps the run's rollouts from starting.
function transitions.renew_client(a)
  proceed_when_full()
  if get(a.run, 'uid') ~= a.uid then return {transitions.is_lost(a) and '' or REPLACED, 0} end
  renew_client(a.run, a.client)
  for _, id in ipairs(a.read) do call('XDEL', replies_key(a.run, a.client), id) end
  local has_unread = call('XLEN', replies_key(a.run, a.client)) > 0
  local is_behind = lag(a.run, 'traces') > number(a.run, 'lag_bytes')
  local is_lost = get(a.run, 'parked') and not has_unread
  return {is_lost and 'It has stopped. ' .. get(a.run, 'halt') or '', is_behind and 1 or 0}
end

-- Tells a client what it needs in order to make up for a rollback (GroupsClient.look). Returns false if the run is not
-- there. Otherwise returns the epoch, the trainer's controls as JSON, the places in `a.groups` of those that are
-- stored, the id of the last result, and the first id that a feed still needs, or ''.
function transitions.look_as_client(a)
  proceed_when_full()
  local run, control, stored = a.run, {}, {}
  if get(run, 'uid') ~= a.uid then return false end
  for _, field in ipairs({
    'signal', 'signalled_at', 'paused', 'aborts', 'served_version', 'policy_version', 'rewinds', 'rewound_to',
  }) do control[field] = get(run, field) or nil end
  for i, group in ipairs(a.groups) do stored[#stored + 1] = not state_of(run, group .. '-0') and i - 1 or nil end
  return {epoch(), cjson.encode(control), stored, get(run, 'traces_last') or '0-0', first_needed(run, 'traces') or ''}
end

-- Ends the client's lease (GroupsClient.leave). A client that has failed keeps the run open, for its restart.
function transitions.leave_run(a)
  proceed_when_full()
  local run = a.run
  if get(run, 'uid') ~= a.uid then return end
  call('ZREM', key(run, 'clients'), a.client)
  set(run, 'last_to_leave', a.client)
  call('UNLINK', replies_key(run, a.client))
  if not get(run, 'taking') then return end
  if a.has_failed then unset(run, 'left') else set(run, 'left', 1) end
  close_if_left(run)
end

-- Makes the run accept no more groups, from any client (GroupsClient.close). Groups that were already added still run.
function transitions.close_run(a)
  proceed_when_full()
  if get(a.run, 'uid') == a.uid then unset(a.run, 'taking', 'left') end
end

-- Queues the rollouts of one group (GroupsClient.add_group). Returns 'added', 'known' if the run has seen the group's
-- id, the number of the run's rewinds if that is not `a.rewinds`, 'rolled' if the client must first make up for a
-- rollback, or the reason why the run accepts no more groups.
function transitions.add_group(a)
  local run = a.run
  if get(run, 'uid') ~= a.uid then return transitions.is_lost(a) and 'rolled' or REPLACED end
  if a.epoch and a.epoch ~= epoch() then return 'rolled' end
  if number(run, 'rewinds') ~= a.rewinds then return number(run, 'rewinds') end
  if state_of(run, a.group .. '-0') or call('ZSCORE', key(run, 'past'), a.group) then return 'known' end
  renew_client(run, a.client)
  if get(run, 'stop') or not get(run, 'taking') then return get(run, 'stop') or 'It is closed.' end
  if get(run, 'halt') then return 'It has stopped. ' .. get(run, 'halt') end
  call('HSET', key(run, 'tasks'), a.group, next_payload())
  for name, value in pairs(a.notes) do set_note(run, a.group, name, value) end
  if a.notes.priority then set(run, 'has_priorities', 1) end
  -- The sink will give it the results that it already has.
  if call('SREM', key(run, 'only_stored'), a.group) == 1 then set(run, 'unchecked', now .. ' ' .. a.group) end
  if outranks_window(run, a.group) then withdraw_all(run) end
  for _, rollout in ipairs(members(run, a.group)) do
    set_state(run, rollout, 'queued')
    push_backlog(run, rollout, 'RPUSH')
  end
  set(run, 'total', number(run, 'submitted'))
  if a.policy_version then set(run, 'policy_version', a.policy_version) end
  admit(run)
  return 'added'
end

-- A queued rollout goes straight to the scorer as cancelled. One that has started is flagged, so that it does not run
-- again, and its worker learns of that when it next renews its lease.
local function cancel_rollout(run, rollout)
  local state = state_of(run, rollout)
  if state == 'running' or state == 'completed' then set_note(run, rollout, 'cancel', 1) end
  if state == 'running' then leases.ask(note(run, rollout, 'worker')) end
  if state == 'queued' then cancel_queued(run, rollout) end
end

local function cancel_group(run, group)
  for _, rollout in ipairs(members(run, group)) do cancel_rollout(run, rollout) end
end

-- Cancels the group that the client knows as `a.group` (GroupsClient.cancel_group). After a rewind, its id in the run
-- has a suffix (see `stored_group` in schemas/job.py).
function transitions.cancel_group(a)
  proceed_when_full()
  if get(a.run, 'uid') ~= a.uid then return end
  cancel_group(a.run, a.group .. (get(a.run, 'rewinds') and '--r' .. get(a.run, 'rewinds') or ''))
end

-- Goes back to the checkpoint of `a.policy_version` (GroupsClient.rewind). Readers of feeds skip what came after it.
function transitions.rewind(a)
  proceed_when_full()
  local run = a.run
  if get(run, 'uid') ~= a.uid or get(run, 'rewind_request') == a.request then return end
  add(run, 'rewinds', 1)
  set(run, 'rewind_request', a.request, 'rewound_to', (get(run, 'rewound_to') or '') .. ' ' .. a.policy_version)
  set(run, 'policy_version', a.policy_version)
  if get(run, 'served_version') then set(run, 'served_version', a.policy_version) end
  for name in pairs(feed_groups(run)) do unset(run, feed_field(name, 'version')) end
  for _, group in ipairs(call('HKEYS', key(run, 'tasks'))) do cancel_group(run, group) end
  set_paused(run, false)
end
