-- What the runs of a sweep share: one count of their spending, one pace, and one expiry. Each run has the sweep's name
-- in its field `sweep`.

local sweep = {leads = {}}

-- A hash of each run's name to the dollars that it has spent. Its other fields are `.usd`, their sum, and `.cap`, the
-- limits.max_cost that the sweep was last submitted with.
function sweep.key(name) return 'rollstream:.sweep:' .. name end

function sweep.of(run)
  local name = get(run, 'sweep')
  return name and name ~= '' and name or nil
end

-- Returns the sweep's runs that Redis has.
function sweep.runs(name)
  local runs = {}
  for _, run in ipairs(call('HKEYS', sweep.key(name))) do
    if string.sub(run, 1, 1) ~= '.' and sweep.of(run) == name then runs[#runs + 1] = run end
  end
  return runs
end

-- Returns the runs of the run's sweep, or the run alone.
function sweep.with(run) return sweep.of(run) and sweep.runs(sweep.of(run)) or {run} end

function sweep.set_spent(name, run, usd)
  local before, total = unpack(call('HMGET', sweep.key(name), run, '.usd'))
  total = (tonumber(total) or 0) + usd - (tonumber(before) or 0)
  call('HSET', sweep.key(name), run, string.format('%.17g', usd), '.usd', string.format('%.17g', total))
end

-- Returns the limits.max_cost that holds for the run, or 0.
function sweep.cap(run)
  return sweep.of(run) and tonumber(call('HGET', sweep.key(sweep.of(run)), '.cap')) or number(run, 'max_cost')
end

-- Returns the dollars that count against that cap.
function sweep.spent(run)
  return sweep.of(run) and tonumber(call('HGET', sweep.key(sweep.of(run)), '.usd')) or number(run, 'usd')
end

function sweep.started(run) return number(run, 'submitted') - number(run, 'queued') end

function sweep.is_going(run)
  return number(run, 'queued') > 0 and not (get(run, 'stop') or get(run, 'halt') or get(run, 'paused'))
end

-- Returns how many jobs the run may have in the queue, or nil if it is of no sweep. With one each, a sweep's runs take
-- turns rollout by rollout. One that is behind, because it was added or held, gets more until it has caught up.
function sweep.window(run, most)
  local name = sweep.of(run)
  if not name then return end
  if not sweep.leads[name] then
    sweep.leads[name] = 0
    for _, other in ipairs(sweep.runs(name)) do
      if sweep.is_going(other) then sweep.leads[name] = math.max(sweep.leads[name], sweep.started(other)) end
    end
  end
  return math.max(1, math.min(most, sweep.leads[name] - sweep.started(run)))
end

-- Taking turns gives most sessions to the slowest run. The next two functions keep a broken run from holding them all.

-- Returns whether another run of the sweep, whose attempts do not fail, has rollouts that could start.
function sweep.has_waiting_run(run)
  for _, other in ipairs(sweep.with(run)) do
    if other ~= run and sweep.is_going(other) and not get(other, 'failing') and endpoint.room(other) > 0 then
      return true
    end
  end
end

-- Returns whether the run's last attempt failed, and it has its even share of the sweep's sessions.
function sweep.must_give_way(run)
  if not get(run, 'failing') or number(run, 'running') == 0 or not sweep.has_waiting_run(run) then return false end
  local sessions, runs = 1, 0
  for _, other in ipairs(sweep.with(run)) do
    sessions = sessions + number(other, 'running')
    if sweep.is_going(other) or number(other, 'running') > 0 then runs = runs + 1 end
  end
  return number(run, 'running') + 1 > sessions / runs
end

-- Returns how many of the run's sessions should make room, because its endpoint is down. One stays, to wait for it.
function sweep.sessions_to_free(run)
  if not sweep.of(run) or not select(3, endpoint.room(run)) or not sweep.has_waiting_run(run) then return 0 end
  return number(run, 'running') - 1
end

-- Sets the keys of a closed run to expire. A sweep's runs expire together, so that submitting it again finds them all.
function sweep.expire(closed, seconds)
  local runs = sweep.with(closed)
  for _, run in ipairs(runs) do
    if call('ZSCORE', OPEN, run) then return end
  end
  for _, run in ipairs(runs) do
    for _, suffix in ipairs(SUFFIXES) do call('EXPIRE', key(run, suffix), seconds) end
  end
  if sweep.of(closed) then call('EXPIRE', sweep.key(sweep.of(closed)), seconds) end
end

function sweep.cancel_expiry(opened)
  local was_closed = sweep.of(opened) and call('PERSIST', sweep.key(sweep.of(opened))) == 1
  for _, run in ipairs(was_closed and sweep.with(opened) or {opened}) do
    for _, suffix in ipairs(SUFFIXES) do
      if suffix ~= 'holder' then call('PERSIST', key(run, suffix)) end
    end
  end
end

-- Takes what the sweep's folders have spent, before any of its runs is opened (sweeps.set_spending). Any other run that
-- Redis no longer has is left out of the count.
function transitions.set_sweep_spending(a)
  for _, run in ipairs(call('HKEYS', sweep.key(a.sweep))) do
    if string.sub(run, 1, 1) ~= '.' and sweep.of(run) ~= a.sweep then sweep.set_spent(a.sweep, run, 0) end
  end
  for run, usd in pairs(a.spent) do sweep.set_spent(a.sweep, run, usd) end
end

-- Returns the names of the sweep's runs (sweeps.list_sweep).
function transitions.list_sweep(a) return sweep.runs(a.sweep) end
