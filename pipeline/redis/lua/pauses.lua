-- Pauses and unpauses a run, and tells a trainer when the whole fleet has obeyed.
--
-- Each pause and unpause raises the run's `signal`. An account may call only after `sync_calls` has given it the run's
-- state, and that also lists it in `callers`. So every account that could have a call in flight is listed there, with
-- the last signal that it has obeyed.

local function set_paused(run, paused, aborts)
  add(run, 'signal', 1)
  set(run, 'signalled_at', math.max(now, number(run, 'signalled_at') + 1))
  unset(run, 'paused', 'aborts')
  if paused then set(run, 'paused', 1) end
  if aborts then set(run, 'aborts', 1) end
end

local function note_caller(a, account)
  local run = account.run
  if get(run, 'uid') ~= account.uid then return end
  local before = call('HGET', key(run, 'callers'), account.id)
  local entry = table.concat({a.stage, account.obeyed or 0, a.worker}, ' ')
  if account.is_idle or get(run, 'done') then
    if before then call('HDEL', key(run, 'callers'), account.id) end
  elseif entry ~= before then
    call('HSET', key(run, 'callers'), account.id, entry)
  end
end

-- Holds the run's model calls and the start of its rollouts or, if `a.paused` is false, releases them
-- (control.set_paused). With `a.abort`, calls in flight are dropped. `a.policy_version` is that of later calls. Workers
-- learn of it in `sync_calls`.
function transitions.pause(a)
  proceed_when_full()
  local run = a.run
  if get(run, 'uid') ~= a.uid then return end
  if a.policy_version then set(run, 'served_version', a.policy_version, 'policy_version', a.policy_version) end
  set_paused(run, a.paused and not get(run, 'done') and not get(run, 'stop'), a.paused and a.abort)
end

-- Returns the live workers that have not obeyed the last signal (control.wait_for_workers). A judge's call samples no
-- token for training, so only a pause that waits for every call waits for scorers.
function transitions.list_disobeying(a)
  proceed_when_full()
  local run, workers = a.run, {}
  for id, entry in pairs(get(run, 'uid') == a.uid and as_table(call('HGETALL', key(run, 'callers'))) or {}) do
    local stage, obeyed, worker = string.match(entry, '^(%a+) (%d+) (.*)$')
    local counts = stage ~= 'scorer' or (get(run, 'paused') and not get(run, 'aborts'))
    if (tonumber(call('ZSCORE', ALIVE, worker)) or 0) < now then
      call('HDEL', key(run, 'callers'), id)
    elseif counts and tonumber(obeyed) < number(run, 'signal') then
      workers[#workers + 1] = worker
    end
  end
  return workers
end
