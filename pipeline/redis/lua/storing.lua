-- Storing: hands entries of `traces` to the sink, which writes them to disk, and marks a run as done. Sinks call the
-- transitions, through SinkClient.
--
-- One sink at a time holds a run. All sinks read under the same consumer name, so a new holder gets the entries that
-- the previous one did not acknowledge.

local RESCORE_BATCH = 32
local KEEP_SECONDS = 24 * 3600

local function is_held_by(a) return get(a.run, 'uid') == a.uid and call('GET', key(a.run, 'holder')) == a.worker end

local function may_store(a) return is_held_by(a) and not get(a.run, 'unchecked') end

local function all_written(run) return has_all_results(run) and call('HLEN', key(run, 'unwritten')) == 0 end

-- Returns whether the run is halted, no worker is busy with it, and its results are on disk. A scorer renews its
-- entries each second, so those that have been idle for longer are not being scored.
local function may_park(run)
  if not get(run, 'halt') or get(run, 'parked') then return false end
  if number(run, 'running') + call('HLEN', key(run, 'unwritten')) > 0 then return false end
  if not get(run, 'judges_halted') then return number(run, 'completed') == 0 end
  for _, pending in ipairs(call('XPENDING', key(run, 'completed'), SCORERS, '-', '+', 10000)) do
    if pending[3] < 5000 then return false end
  end
  return true
end

-- Returns a version stamp of the run's spec, results and spend. It changes whenever a file of its folder would.
local function edition(run)
  return table.concat({get(run, 'spec_version'), get(run, 'traces_last') or '', get(run, 'usd') or ''}, ' ')
end

-- Trims the run's streams. Once the run is done and every reader has acknowledged everything, it also removes the run
-- from the open runs and sets its keys to expire.
local function tidy(run)
  local completed = trim_acknowledged(run, 'completed', 0)
  local traces = trim_acknowledged(run, 'traces', number(run, 'tail_bytes'))
  if completed and traces and get(run, 'done') and call('ZREM', OPEN, run) == 1 then
    call('DEL', key(run, 'holder'))
    sweep.expire(run, KEEP_SECONDS)
  end
end

-- Returns whether a sink that writes in large batches should not wait for more results.
local function is_urgent(run)
  return has_all_results(run) or get(run, 'halt') or lag(run, 'traces') > math.min(number(run, 'lag_bytes') / 2, 2 ^ 23)
end

-- Returns whether a sink must go on looking at the run even if it does not change. A feed's reader may be any program,
-- and only `tidy` notices what that has acknowledged.
local function has_sink_work(run)
  return not get(run, 'home') or get(run, 'unchecked') or has_all_results(run)
    or (get(run, 'halt') and not get(run, 'parked')) or lag(run, 'traces') > number(run, 'lag_bytes')
    or call('EXISTS', key(run, 'unwritten'), key(run, 'rescore')) > 0
end

-- Returns the runs that have changed since the sink's last survey, those that it names in `a.again`, and a few others.
local function runs_to_survey(a)
  local runs, seen = {}, {}
  for _, some in ipairs({
    call('ZRANGEBYSCORE', index.CHANGED, a.since, '+inf'), a.again,
    index.some_open(a.turn * index.MOST_RESTING, index.MOST_RESTING),
  }) do
    for _, run in ipairs(some) do runs[#runs + 1], seen[run] = not seen[run] and run or nil, true end
  end
  return runs
end

-- Tidies runs (SinkClient.survey). Returns the epoch, the time, the fields of an OpenRun for each that is not done, and
-- the names of the others. In place of those names it returns false if it has looked at every run. It does so for a
-- sink that serves only some runs, and for one that cannot know what has changed.
function transitions.survey(a)
  proceed_when_full()
  local is_current = not a.only and a.epoch == epoch() and a.since <= now and a.since > now - index.KEEP_CHANGED
  local runs, others = {}, {}
  for _, run in ipairs(is_current and runs_to_survey(a) or open_runs(a.only)) do
    local is_open = is_served(run) and call('ZSCORE', OPEN, run)
    if is_open then tidy(run) end
    if is_open and not get(run, 'done') then
      runs[#runs + 1] = {run, get(run, 'uid'), number(run, 'spec_version'), call('GET', key(run, 'holder')) or '',
        get(run, 'home') or '', get(run, 'last_written') or '', get(run, 'unchecked') or '', get(run, 'fed') or '',
        is_urgent(run) and 1 or 0, has_sink_work(run) and 1 or 0}
    else
      others[#others + 1] = run
    end
  end
  return {epoch(), now, runs, is_current and others}
end

-- Makes this sink the run's holder, if it has none (SinkClient.hold). Returns 1 if this sink holds the run, else 0. The
-- sink has checked its own folder against `a.seen_home` and `a.seen_written`, so the hold is refused if either value
-- has changed since.
function transitions.hold(a)
  proceed_when_full()
  if is_held_by(a) then return 1 end
  if get(a.run, 'uid') ~= a.uid or (get(a.run, 'home') or '') ~= a.seen_home then return 0 end
  if (get(a.run, 'last_written') or '') ~= a.seen_written then return 0 end
  if not call('SET', key(a.run, 'holder'), a.worker, 'NX', 'PX', a.lease) then return 0 end
  changed[a.run] = true
  return 1
end

-- Extends a sink's holds on its runs (SinkClient.renew). A lease of 0 releases them.
function transitions.renew_holds(a)
  proceed_when_full()
  for _, run in ipairs(a.runs) do
    if call('GET', key(run, 'holder')) == a.worker then call('PEXPIRE', key(run, 'holder'), a.lease) end
    changed[run] = a.lease == 0 or nil
  end
end

local function wanted_for_rescoring(run)
  if lag(run, 'completed') > number(run, 'lag_bytes') then return {} end
  return call('SRANDMEMBER', key(run, 'rescore'), RESCORE_BATCH)
end

-- Gives the run's holder its next work (SinkClient.take). Returns {spend, edition, entries, rollouts}. The
-- spend is JSON, and at most one of the others is not empty:
-- - entries: the next traces to write.
-- - rollouts: if there are no entries, the rollouts whose stored traces the sink should pass to `rescore`.
-- - edition: if every result is written, or the run may be parked, and only the summary is missing, the value to pass
--   to `finish`.
function transitions.take_traces(a)
  proceed_when_full()
  if not may_store(a) then return {'{}', '', {}, {}} end
  -- Record the home here and not in `hold`, because only here is the folder known to exist. Otherwise a sink that died
  -- before creating it would leave a run that no other sink could take over.
  if get(a.run, 'home') ~= a.home then set(a.run, 'home', a.home) end
  local entries = read_traces(a.run, SINK, SINK, '0', a.count)
  local spend = cjson.encode(spend_of(a.run))
  if #entries > 0 then return {spend, '', entries, {}} end
  local is_over = all_written(a.run) or may_park(a.run)
  return {spend, is_over and edition(a.run) or '', {}, wanted_for_rescoring(a.run)}
end

-- Sends traces that the sink has read from disk to the scorer again, after a `retry` (SinkClient.rescore).
function transitions.rescore(a)
  if not is_held_by(a) then return end
  for _, rollout in ipairs(a.rollouts) do
    local trace = next_payload()
    if call('SREM', key(a.run, 'rescore'), rollout) == 1 and state_of(a.run, rollout) == 'completed' then
      if trace ~= '' then
        complete(a.run, rollout, trace, '')
      elseif has_task(a.run, rollout) then -- The trace was deleted from the file, so run the rollout again.
        set_state(a.run, rollout, 'queued')
        call('RPUSH', key(a.run, 'backlog'), rollout)
      else
        set_state(a.run, rollout, 'error')
        call('SADD', key(a.run, 'taskless'), rollout)
      end
    end
  end
end

-- Records that the entries are on disk (SinkClient.acknowledge). Returns whether all the run's results are written.
function transitions.acknowledge(a)
  proceed_when_full()
  if not may_store(a) then return end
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

-- Marks the run as done, or as parked if it is halted, once the sink has written the summary for `a.edition`
-- (SinkClient.finish). It does nothing if the run has changed since that edition.
function transitions.finish(a)
  proceed_when_full()
  if not may_store(a) or edition(a.run) ~= a.edition then return end
  if not all_written(a.run) then
    if may_park(a.run) then set(a.run, 'parked', 1) end
    return
  end
  clear_halt(a.run)
  unset(a.run, 'paused')
  set(a.run, 'done', 1)
  call('DEL', key(a.run, 'holder'))
  tidy(a.run)
end
