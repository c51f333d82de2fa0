-- Lists the runs that each stage must look at, so that a poll costs the same however many runs wait. This file has no
-- transition of its own: every transition ends by calling `index.update` for each run that it has changed.
--
-- - Session workers: a run with queued rollouts but no job in the RQ queue waits in a line. Runs that wait for the same
--   pool, or for the same endpoints, share one, with the run that least recently started a rollout first.
-- - Scorers: UNSCORED has the runs with entries to score or rollouts to cancel.
-- - Sinks: CHANGED has the runs that have changed lately.
--
-- A queue's lines, and UNSCORED, are sorted by when each member is due. One that had nothing to give rests until its
-- run changes. Some causes of a wait end without a change, so each poll also looks at a few resting members in turn.

local index = {
  UNSCORED = 'rollstream:.unscored',
  CHANGED = 'rollstream:.changed', -- sorted set: runs, by when they last changed
  KEEP_CHANGED = 60000,
  MOST_DUE = 12,
  MOST_RESTING = 4,
  REST = 60000,
}

function index.lines_key(queue) return 'rollstream:.lines:' .. queue end

-- Returns the members to look at in this poll.
function index.next(set)
  local members = call('ZRANGEBYSCORE', set, '-inf', now, 'LIMIT', 0, index.MOST_DUE)
  for _, resting in ipairs(call('ZRANGEBYSCORE', set, now + 1, '+inf', 'LIMIT', 0, index.MOST_RESTING)) do
    members[#members + 1] = resting
  end
  return members
end

function index.put_back(set, member, is_due) call('ZADD', set, is_due and now or now + index.REST, member) end

function index.line_key(run, cause) return 'rollstream:.line:' .. get(run, 'queue') .. ' ' .. cause end

function index.pool_line(run)
  return number(run, 'max_live') > 0 and index.line_key(run, get(run, 'pool') .. ' ' .. get(run, 'max_live'))
end

function index.endpoints_line(run)
  local cause = ''
  for _, used in ipairs(endpoint.of_run(run)) do cause = cause .. (used.waits and '+' or '-') .. used.id end
  return index.line_key(run, cause)
end

-- Returns the key of the line in which the run must wait, or nil if it need not. Also returns whether the wait may end
-- with time alone, as at a rate limit.
function index.line_of(run)
  if number(run, 'queued') == 0 or not is_intact(run) then return end
  local has_suspects = call('EXISTS', key(run, 'suspects')) == 1
  if not has_suspects and call('EXISTS', key(run, 'admitted')) == 1 then return end
  local free, why = room(run)
  local is_timed = free > 0 or (why == HELD.calls and not get(run, 'paused'))
  local has_backlog = call('EXISTS', key(run, 'backlog'), key(run, 'ranked')) > 0
  local is_shared = (is_timed or why == HELD.pool) and has_backlog and not has_suspects
  if not is_shared then return index.line_key(run, '/' .. run), is_timed end
  return why ~= HELD.calls and index.pool_line(run) or index.endpoints_line(run), is_timed
end

-- Admits rollouts of the runs at the front of the line, as far as they have room, and adds those runs to `seen`.
-- Returns whether the line is still due.
function index.serve_line(queue, line, seen)
  local admitted = 0
  for _, run in ipairs(call('ZRANGE', line, 0, 4 * WINDOW - 1)) do
    local free = 0
    if is_intact(run) and get(run, 'queue') == queue then
      seen[#seen + 1] = is_served(run) and run or nil
      free = admit(run)
    end
    local its_line, is_timed = index.line_of(run)
    if its_line == line then return is_timed end
    call('ZREM', line, run)
    changed[run] = true
    admitted = admitted + math.min(free, 1)
    if free > 0 and admitted >= free then break end
  end
  return true
end

-- Admits rollouts of some of the runs that wait for this queue. Returns the runs that it has looked at.
function index.admit_waiting(queue)
  local lines, seen = index.lines_key(queue), {}
  -- Runs in different lines may still compete for one limit, so the longest wait comes first here too.
  local some, starts = index.next(lines), {}
  for _, line in ipairs(some) do starts[line] = tonumber(call('ZRANGE', line, 0, 0, 'WITHSCORES')[2]) or 0 end
  table.sort(some, function(left, right) return starts[left] < starts[right] end)
  for _, line in ipairs(some) do
    local is_due = index.serve_line(queue, line, seen)
    if call('EXISTS', line) == 1 then index.put_back(lines, line, is_due) else call('ZREM', lines, line) end
  end
  return seen
end

function index.needs_scorer(run)
  if get(run, 'judges_halted') or (get(run, 'paused') and get(run, 'has_judges') == '1') then return false end
  return number(run, 'unscored') > 0 or (number(run, 'queued') > 0 and (get(run, 'stop') or only_fatal_errors(run)))
end

-- Lists the run wherever it belongs. If it `has_changed`, it also becomes due there.
function index.update(run, has_changed)
  local when = has_changed and 'LT' or 'NX'
  if has_changed then
    call('ZADD', index.CHANGED, now, run)
    load(run, 'v', 'queue', 'queued', 'unscored', 'max_live', 'paused', 'judges_halted', 'stop', 'fatal')
  end
  if index.needs_scorer(run) then
    call('ZADD', index.UNSCORED, when, now, run)
  else
    call('ZREM', index.UNSCORED, run)
  end
  local line = index.line_of(run)
  if line then
    call('ZADD', line, call('ZSCORE', OPEN, run) or 0, run)
    call('ZADD', index.lines_key(get(run, 'queue')), when, now, line)
  end
  if has_changed and index.pool_line(run) then -- It may have left room in its pool.
    call('ZADD', index.lines_key(get(run, 'queue')), 'XX', 'LT', now, index.pool_line(run))
  end
end

-- Returns `count` of the open runs, from the place `from` on, which wraps around.
function index.some_open(from, count)
  local total = call('ZCARD', OPEN)
  if total <= count then return call('ZRANGE', OPEN, 0, -1) end
  local runs = call('ZRANGE', OPEN, from % total, from % total + count - 1)
  for _, run in ipairs(#runs < count and call('ZRANGE', OPEN, 0, count - #runs - 1) or {}) do runs[#runs + 1] = run end
  return runs
end
