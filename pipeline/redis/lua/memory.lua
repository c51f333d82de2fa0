-- Frees what is already stored when Redis is full. A client that meets a full Redis asks for one level after another:
-- 1. the streams of closed runs;
-- 2. the events, and the acknowledged traces, of all runs;
-- 3. the tasks and errors of failed groups, which only a `retry` would need.

local memory = {SCAN = 2000}

function memory.empty(run, stream)
  if call('XLEN', key(run, stream)) == 0 then return end
  add(run, stream .. '_trimmed', call('XTRIM', key(run, stream), 'MAXLEN', 0))
  call('DEL', key(run, stream .. '-marks'))
end

-- It looks at a part of the run's tasks each time.
function memory.free_failed(run)
  if get(run, 'fed') or number(run, 'error') + number(run, 'cancelled') == 0 then return end
  local found = call('HSCAN', key(run, 'tasks'), get(run, 'freeing_at') or 0, 'COUNT', memory.SCAN)
  set(run, 'freeing_at', found[1])
  for group in pairs(as_table(found[2])) do
    local rollouts, is_stored = members(run, group), true
    for _, rollout in ipairs(rollouts) do is_stored = is_stored and is_written(run, rollout) end
    if is_stored then
      call('HDEL', key(run, 'tasks'), group)
      for _, rollout in ipairs(rollouts) do drop_notes(run, rollout, 'errors') end
      set(run, 'has_freed_errors', 1)
    end
  end
end

-- Frees memory up to `a.level` (Store). Level 4 frees no more than 3, and notes for `status` that it was not enough.
function transitions.free_memory(a)
  proceed_when_full()
  for _, run in ipairs(call('SMEMBERS', RUNS)) do
    if is_served(run) and (a.level > 1 or not call('ZSCORE', OPEN, run)) then
      memory.empty(run, 'events')
      for _, stream in ipairs({'completed', 'traces'}) do
        if trim_acknowledged(run, stream, 0) then memory.empty(run, stream) end
      end
      if a.level > 2 then memory.free_failed(run) end
    end
  end
  if a.level > 3 then call('HSET', FLEET, 'full_at', now) end
end

-- Returns what a full Redis waits for, or '' if no client has just found it full.
function memory.describe()
  if now - (tonumber(call('HGET', FLEET, 'full_at')) or 0) > 3000 then return '' end
  local waits = {}
  for _, run in ipairs(open_runs()) do
    local function add_wait(has_to, what) waits[#waits + 1] = has_to and #waits < 5 and what .. run or nil end
    local unwritten = call('HLEN', key(run, 'unwritten'))
    add_wait(number(run, 'completed') > 0, 'a scorer to take the traces of ')
    add_wait(unwritten > 0, 'a sink to store the results of ')
    add_wait(unwritten == 0 and lag(run, 'traces') > 0 and next(feed_groups(run)), 'the feeds to read the results of ')
    add_wait(number(run, 'queued') + number(run, 'running') > 0, 'the end of the unfinished rollouts of ')
  end
  return #waits > 0 and table.concat(waits, ', and ') or 'another program to free memory'
end

-- Returns the same (Store).
function transitions.describe_full() return memory.describe() end
