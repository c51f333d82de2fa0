-- Redis may go back in time, in a failover or a restart from a snapshot, or lose everything. The stored results win.
--
-- Each new connection names the server that it has reached. When that changes, a new epoch begins and every run is
-- `unchecked`: no rollout starts and no result is published, until a sink has compared the run with its folder.

local rollback = {
  DELETED = 'rollstream:.deleted', -- sorted set: the uids of the runs that were most recently deleted on purpose
  KEEP_DELETED = 1000,
  RECONNECT = 600, -- milliseconds into an epoch by which a live sink has turned up
  OFFER = 15000,   -- and by which it has looked through its folders
}

-- Starts a new epoch unless `a.server` is the server of the present one (Store, for each new connection).
function transitions.note_server(a)
  if call('HGET', FLEET, 'server') == a.server then return end
  proceed_when_full()
  call('HSET', FLEET, 'server', a.server, 'epoch', now .. ' ' .. a.server)
  for _, run in ipairs(call('SMEMBERS', RUNS)) do
    -- Sinks from before version 5 do not check.
    if KNOWN_VERSIONS[get(run, 'v')] and number(run, 'v') >= 5 then set(run, 'unchecked', now, 'rolled_at', now) end
  end
end

-- Returns whether the run has vanished without anyone deleting it (lost_runs.is_lost).
function transitions.is_lost(a)
  return not get(a.run, 'uid') and not call('ZSCORE', rollback.DELETED, a.uid)
end

-- Describes the folder of a lost run, so that a producer of that name continues it (lost_runs.offer).
function transitions.offer_lost(a)
  if transitions.is_lost(a) then call('SET', key(a.run, 'lost'), next_payload(), 'EX', KEEP_SECONDS) end
end

-- Notes that a sink has offered all its folders in the epoch `a.epoch` (lost_runs.end_offers).
function transitions.end_offers(a)
  proceed_when_full()
  call('HSET', FLEET, 'offered', a.epoch)
end

-- Returns that description or '', and whether a sink may be about to give one (lost_runs.find_offer).
function transitions.find_lost(a)
  proceed_when_full()
  local age, patience = now - tonumber(string.match(epoch(), '^%d+')), rollback.RECONNECT
  for _, worker in ipairs(age < rollback.OFFER and call('HVALS', WORKERS) or {}) do
    if cjson.decode(worker).stage == 'sink' then patience = rollback.OFFER end
  end
  local may_come = age >= 0 and age < patience and call('HGET', FLEET, 'offered') ~= epoch()
  return {call('GET', key(a.run, 'lost')) or '', may_come and 1 or 0}
end

-- Returns whether a result in the folder takes precedence over what Redis has for the rollout. It does, unless it is an
-- error that is being retried.
function rollback.wins(run, rollout, stored)
  return stored.status == 'scored' or stored.revision >= revision_of(run, rollout) or is_written(run, rollout)
end

-- Gives the rollout its stored result, and ends any attempt at it. Returns whether it had no result before.
function rollback.take_stored(run, rollout, stored)
  local state = state_of(run, rollout)
  if state == 'running' then release(run, rollout) end
  if stored.revision > revision_of(run, rollout) then set_note(run, rollout, 'revision', stored.revision) end
  if stored.status ~= 'scored' then set_note(run, rollout, 'attempt', stored.attempt) end
  drop_journal(run, rollout)
  record_result(run, rollout, stored)
  return state and not FINAL[state]
end

function rollback.is_outdated(run, rollout, stored)
  local agrees = state_of(run, rollout) == stored.status and stored.revision <= revision_of(run, rollout)
  return not agrees and rollback.wins(run, rollout, stored)
end

-- Returns those of `a.stored`, each {rollout, status, revision}, that Redis must adopt (CheckClient.outdated).
function transitions.list_outdated(a)
  local outdated = {}
  for _, it in ipairs(is_held_by(a) and a.stored or {}) do
    if rollback.is_outdated(a.run, it[1], {status = it[2], revision = it[3]}) then outdated[#outdated + 1] = it[1] end
  end
  return outdated
end

-- Takes results from the folder (CheckClient.adopt). If the run has a reader besides the sink, those that the stream
-- has lost are appended to it again. A run from a task file is spared that after losing everything, as it may not fit.
function transitions.adopt(a)
  proceed_when_full()
  local run = a.run
  if not is_held_by(a) then return end
  local has_readers = get(run, 'fed') or (next(feed_groups(run)) and not get(run, 'was_lost'))
  for _, result in ipairs(a.results) do
    local rollout, traces = result.rollout, {}
    for i = 1, #result.seats do traces[i] = next_payload() end
    if rollback.is_outdated(run, rollout, result) then
      local is_new = rollback.take_stored(run, rollout, result)
      if is_new and has_readers then append_result(run, rollout, result, traces) else count_reward(run, result) end
    end
  end
end

-- A fed run deletes the state of its stored groups, so it counts anew: `a.counts`, which are the folder's results that
-- have no state here, and the states. `a.groups` are the latest groups of those results. Returns false if one of them
-- has just been submitted again.
function rollback.recount(a)
  local run, counts, submitted = a.run, a.counts, 0
  for _, group in ipairs(a.groups) do
    if state_of(run, group .. '-0') then return false end
    if not call('ZSCORE', key(run, 'past'), group) then call('SADD', key(run, 'only_stored'), group) end
  end
  for _, state in ipairs(call('HVALS', key(run, 'state'))) do counts[state] = (counts[state] or 0) + 1 end
  for state, count in pairs(counts) do
    set(run, state, count)
    submitted = submitted + count
  end
  set(run, 'submitted', submitted, 'total', submitted)
  -- Ids of groups hold the count of rewinds, so a lower count would give new groups the ids of stored ones.
  for _ = number(run, 'rewinds') + 1, a.rewinds do
    set(run, 'rewinds', number(run, 'rewinds') + 1, 'rewound_to', (get(run, 'rewound_to') or '') .. ' 0')
  end
  return true
end

-- Records that the run agrees with its folder, unless that came into doubt again after `a.unchecked` was read
-- (CheckClient.finish). Returns 1 if it did.
function transitions.finish_check(a)
  proceed_when_full()
  local run = a.run
  if not is_held_by(a) or (get(run, 'unchecked') or '') ~= a.unchecked then return 0 end
  if get(run, 'fed') and not rollback.recount(a) then return 0 end
  set(run, 'last_written', a.last_written, 'total', math.max(number(run, 'total'), number(run, 'submitted')))
  unset(run, 'unchecked')
  raise_spend(run, a.spend)
  return 1
end

-- Puts back a trainer's last pause, unpause and rewinds, if Redis has lost them (GroupsClient.restore).
function transitions.restore_control(a)
  proceed_when_full()
  local run, control = a.run, cjson.decode(a.control)
  if get(run, 'uid') ~= a.uid then return end
  if control.rewinds and tonumber(control.rewinds) >= number(run, 'rewinds') then
    set(run, 'rewinds', control.rewinds, 'rewound_to', control.rewound_to)
    for _, group in ipairs(call('HKEYS', key(run, 'tasks'))) do
      if not string.match(group, '%-%-r' .. control.rewinds .. '$') then cancel_group(run, group) end
    end
  end
  if (tonumber(control.signalled_at) or 0) > number(run, 'signalled_at') then
    set(run, 'signal', math.max(number(run, 'signal'), tonumber(control.signal)))
    set_paused(run, control.paused, control.aborts)
    for _, field in ipairs({'served_version', 'policy_version'}) do
      if control[field] then set(run, field, control[field]) end
    end
  end
end
