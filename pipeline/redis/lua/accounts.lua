-- Counts what each run's model calls cost, and halts a run whose calls cannot go on. This file has no transition of its
-- own: reports come with `sync_calls`, and with the transitions that publish the work that they paid for.
--
-- Users are told that a halted run has stopped. Unlike a cancelled run, it records no result for what is unfinished, so
-- it goes on when it is opened again. Once its workers have let go and its results are on disk, it is `parked`.

local SPEND = {'usd', 'estimated_usd', 'priced_calls', 'unpriced_calls'}

-- With `judges_too`, scorers leave the run as well, if scoring it calls a model.
local function halt(run, reason, judges_too)
  if get(run, 'stop') or get(run, 'done') then return end
  if not get(run, 'halt') then set(run, 'halt', reason, 'halted_at', now) end
  if judges_too and get(run, 'has_judges') == '1' then set(run, 'judges_halted', 1) end
end

local function clear_halt(run) unset(run, 'halt', 'halted_at', 'judges_halted', 'parked') end

local function describe_cap(run)
  local spender = sweep.of(run) and 'The sweep' or 'It'
  return string.format('%s has spent its limits.max_cost of $%g. Raise that to go on.', spender, sweep.cap(run))
end

-- Call this whenever the run's spend may have changed.
local function enforce_cap(run)
  if sweep.of(run) then sweep.set_spent(sweep.of(run), run, number(run, 'usd')) end
  local cap = sweep.cap(run)
  if cap > 0 and sweep.spent(run) >= cap then
    for _, other in ipairs(sweep.with(run)) do halt(other, describe_cap(run), true) end
  elseif cap > 0 and number(run, 'unpriced_calls') > number(run, 'unpriced_before') then
    halt(run, 'A call had no known price, so limits.max_cost cannot be kept. Set the price to go on.', true)
  end
end

-- Returns the run's Spend (pipeline/spend.py).
local function spend_of(run)
  local spend = {}
  for _, field in ipairs(SPEND) do spend[field] = number(run, field) end
  return spend
end

-- Takes the folder's count of what was spent, if Redis knows of less.
local function raise_spend(run, spend)
  for _, field in ipairs(spend and spend.usd > number(run, 'usd') and SPEND or {}) do
    set(run, field, string.format('%.17g', spend[field]))
  end
end

local function note_answered(run, endpoints)
  for _, id in ipairs(endpoints) do
    local answered = get(run, 'answered') or ''
    if not string.find(answered, id, 1, true) then set(run, 'answered', answered .. ' ' .. id) end
  end
end

-- Adds to the run what the account has spent since its last report. It needs no fencing token, because an attempt that
-- has lost its lease is billed all the same.
local function add_spend(run, account)
  local last = call('HGET', key(run, 'spenders'), account.id)
  local before, after = last and cjson.decode(last) or account.confirmed or {}, account.spend
  if after.priced_calls + after.unpriced_calls <= (before.priced_calls or 0) + (before.unpriced_calls or 0) then
    return
  end
  for _, field in ipairs(SPEND) do
    if after[field] ~= (before[field] or 0) then
      set(run, field, string.format('%.17g', number(run, field) + after[field] - (before[field] or 0)))
    end
  end
  call('HSET', key(run, 'spenders'), account.id, cjson.encode(after))
  enforce_cap(run)
end

-- Records the AccountReports in `a.accounts`, which a worker of the stage `a.stage` has sent.
local function record_accounts(a)
  for _, account in ipairs(a.accounts or {}) do
    if get(account.run, 'uid') == account.uid then
      note_answered(account.run, account.answered)
      add_spend(account.run, account)
      if account.stop then halt(account.run, account.stop, a.stage == 'scorer') end
    end
  end
end

-- Returns an AccountState as JSON.
local function describe_account(account, stage)
  local run = account.run
  local cap = sweep.cap(run)
  local state = {answered = get(run, 'answered') or '', usd_left = cap > 0 and cap - sweep.spent(run) or nil}
  local is_over = get(run, 'uid') ~= account.uid or get(run, 'stop') or get(run, 'done')
  state.signal, state.resumes = number(run, 'signal'), number(run, 'resumes')
  if stage ~= 'scorer' then
    -- The agents of a run that is over are about to be stopped.
    state.is_paused = (is_over or get(run, 'paused')) and true or nil
    state.stop = not is_over and get(run, 'halt') or nil
    state.aborts = state.is_paused and get(run, 'aborts') and true or nil
    state.policy_version = get(run, 'served_version') or nil
  elseif is_over then
    -- What the agents have finished is still judged, as far as the cap allows.
    state.is_closed, state.stop = true, cap > 0 and state.usd_left <= 0 and describe_cap(run) or nil
  else
    -- A scorer lets go of a paused run's traces, as of a halted run's, so that they do not keep other runs' waiting.
    state.stop = get(run, 'judges_halted') and get(run, 'halt') or get(run, 'paused') and 'It is paused.' or nil
  end
  return cjson.encode(state)
end
