-- From `traces` to the disk. One sink holds a run; all read as one consumer, so a new holder inherits what is pending.

local RESCORE_BATCH = 32
local KEEP_SECONDS = 24 * 3600

local function is_held_by(a) return get(a.run, 'uid') == a.uid and call('GET', key(a.run, 'holder')) == a.worker end

local function all_written(run) return has_all_results(run) and call('HLEN', key(run, 'unwritten')) == 0 end

-- Changes whenever the summary would.
local function edition(run) return get(run, 'spec_version') .. ' ' .. (get(run, 'traces_last') or '') end

-- Trims, and once the run is done and every reader has acknowledged all of it, lets its keys expire.
local function tidy(run)
  local completed = trim_acknowledged(run, 'completed', 0)
  local traces = trim_acknowledged(run, 'traces', number(run, 'tail_bytes'))
  if completed and traces and get(run, 'done') and call('ZREM', OPEN, run) == 1 then
    call('DEL', key(run, 'holder'))
    for _, suffix in ipairs(SUFFIXES) do call('EXPIRE', key(run, suffix), KEEP_SECONDS) end
  end
end

-- Returns, for each run that is not done: name, uid, spec version, holder, home, and the last result written.
function transitions.survey(a)
  proceed_when_full()
  local runs = {}
  for _, run in ipairs(open_runs(a.only)) do
    tidy(run)
    if not get(run, 'done') then
      runs[#runs + 1] = {run, get(run, 'uid'), number(run, 'spec_version'), call('GET', key(run, 'holder')) or '',
        get(run, 'home') or '', get(run, 'last_written') or ''}
    end
  end
  return runs
end

-- The sink has checked its folder against `seen_home` and `seen_written`; the hold is refused if either has moved on.
function transitions.hold(a)
  proceed_when_full()
  if is_held_by(a) then return 1 end
  if get(a.run, 'uid') ~= a.uid or (get(a.run, 'home') or '') ~= a.seen_home then return 0 end
  if (get(a.run, 'last_written') or '') ~= a.seen_written then return 0 end
  return call('SET', key(a.run, 'holder'), a.worker, 'NX', 'PX', a.lease) and 1 or 0
end

function transitions.renew_holds(a)
  proceed_when_full()
  for _, run in ipairs(a.runs) do
    if call('GET', key(run, 'holder')) == a.worker then call('PEXPIRE', key(run, 'holder'), a.lease) end
  end
end

local function wanted_for_rescoring(run)
  if lag(run, 'completed') > number(run, 'lag_bytes') then return {} end
  return call('SRANDMEMBER', key(run, 'rescore'), RESCORE_BATCH)
end

-- Returns the run's edition if only its summary is missing; the entries; and, once all is written,
-- rollouts to `rescore`.
function transitions.take_traces(a)
  proceed_when_full()
  if not is_held_by(a) then return {'', {}, {}} end
  -- Only now is the folder known to exist, so that a sink that dies before making it does not strand the run.
  if get(a.run, 'home') ~= a.home then set(a.run, 'home', a.home) end
  local entries = read_traces(a.run, SINK, SINK, '0', a.count)
  if #entries > 0 then return {'', entries, {}} end
  return {all_written(a.run) and edition(a.run) or '', {}, wanted_for_rescoring(a.run)}
end

function transitions.rescore(a)
  if not is_held_by(a) then return end
  for _, rollout in ipairs(a.rollouts) do
    local trace = next_payload()
    if call('SREM', key(a.run, 'rescore'), rollout) == 1 and state_of(a.run, rollout) == 'completed' then
      if trace ~= '' then
        complete(a.run, rollout, trace, '')
      else -- Someone has deleted its line.
        set_state(a.run, rollout, 'queued')
        call('RPUSH', key(a.run, 'backlog'), rollout)
      end
    end
  end
end

function transitions.acknowledge(a)
  proceed_when_full()
  if not is_held_by(a) then return end
  for _, entry in ipairs(a.entries) do
    local id, rollout = entry[1], entry[2]
    call('XACK', key(a.run, 'traces'), SINK, id)
    if call('HGET', key(a.run, 'unwritten'), rollout) == id then
      call('HDEL', key(a.run, 'unwritten'), rollout)
      forget_if_written(a.run, group_of(rollout))
    end
  end
  if a.last_written then set(a.run, 'last_written', a.last_written) end
  tidy(a.run)
  return all_written(a.run)
end

-- The summary of this edition is on disk.
function transitions.finish(a)
  proceed_when_full()
  if not is_held_by(a) or not all_written(a.run) or edition(a.run) ~= a.edition then return end
  set(a.run, 'done', 1)
  call('DEL', key(a.run, 'holder'))
  tidy(a.run)
end
