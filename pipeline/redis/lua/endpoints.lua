-- The state that the fleet shares about each endpoint: its limits, the pace that answers of 429 have set, and whether
-- it is down. It decides when a call may be sent (see calls.lua), and how many rollouts may start (see admission.lua).
-- This file has no transition of its own.
--
-- An endpoint has a state only once it has had a limit or a failure. The state is one JSON object, `s` below. Its times
-- are milliseconds since `s.born`, because cjson keeps only 14 digits.

local endpoint = {}

do
  local KEEP_SECONDS = 24 * 3600
  -- A limit per minute is spread over a little more than a minute. So calls that are granted late (CATCH_UP), or that
  -- take a while to reach the provider, still never crowd one of its minutes.
  local MINUTE, CATCH_UP = 61200, 500
  local TOKEN_BURST = 10000 -- how far ahead of an even pace tokens may be used
  local POLL = 20           -- how soon to ask again when there is no telling when a slot will be free
  local STALE = 3000        -- after this long without a report, a state no longer holds rollouts back
  local STEP, GENTLE_STEPS = 250, 8
  local LIMITS = {'rpm', 'tpm', 'max_calls'}
  local loaded = {}

  function endpoint.key(id) return 'rollstream:.endpoint:' .. id end

  -- Returns the endpoint's state, or false if it has none. With `create`, a missing state is made.
  function endpoint.load(id, create)
    if loaded[id] == nil then
      local text = call('GET', endpoint.key(id))
      loaded[id] = text and cjson.decode(text)
    end
    if create and not loaded[id] then
      loaded[id] = {
        id = id, born = now, heard = 0, declared = {}, limits = {}, limits_at = 0, workers = {}, waiting = 0, lead = 0,
        next_request = 0, next_tokens = -TOKEN_BURST, seconds = {}, pace = 0, recoveries = 0,
      }
    end
    return loaded[id]
  end

  function endpoint.save(s) call('SET', endpoint.key(s.id), cjson.encode(s), 'EX', KEEP_SECONDS) end
  function endpoint.time(s) return now - s.born end

  -- Returns the endpoints that the run's seats and judges call, each as {id, name, waits, limits}.
  function endpoint.of_run(run) return cjson.decode(get(run, 'endpoints') or '[]') end

  function endpoint.stricter(limits, others)
    local both = {}
    for _, name in ipairs(LIMITS) do
      local least = math.min(limits[name] or math.huge, others[name] or math.huge)
      if least < math.huge then both[name] = least end
    end
    return both
  end

  -- Sets `s.limits` to the strictest of those that the unfinished runs have declared.
  function endpoint.gather_limits(s)
    s.limits, s.limits_at, s.limited_by = {}, endpoint.time(s), nil
    for run, limits in pairs(s.declared) do
      if not get(run, 'uid') or get(run, 'done') or get(run, 'parked') then
        s.declared[run] = nil
      else
        local before = s.limits
        s.limits = endpoint.stricter(before, limits)
        for _, name in ipairs(LIMITS) do
          if s.limits[name] ~= before[name] then s.limited_by = run end
        end
      end
    end
  end

  -- Makes the run's limits apply to everyone who calls its endpoints. With `withdraw`, they no longer apply.
  function endpoint.declare_limits(run, withdraw)
    for _, used in ipairs(endpoint.of_run(run)) do
      if used.limits then
        local s = endpoint.load(used.id, true)
        s.declared[run] = not withdraw and used.limits or nil
        endpoint.gather_limits(s)
        endpoint.save(s)
      end
    end
  end

  -- Tokens are counted by the second in which their call was sent.
  function endpoint.count_tokens(s, tokens, sent)
    local second = tostring(math.floor(sent / 1000))
    s.seconds[second] = (s.seconds[second] or 0) + tokens
  end

  function endpoint.tokens_in_last_minute(s)
    local total, first = 0, (endpoint.time(s) - MINUTE) / 1000 - 1
    for second, tokens in pairs(s.seconds) do
      if tonumber(second) < first then s.seconds[second] = nil else total = total + tokens end
    end
    return total
  end

  function endpoint.correct_tokens(s, limits, tokens, sent)
    endpoint.count_tokens(s, tokens, sent)
    s.next_tokens = math.min(s.next_tokens + tokens * MINUTE / limits.tpm, endpoint.time(s) + MINUTE)
  end

  -- Returns the milliseconds until the ticket's call may be sent, which is 0 or less if it may be sent now. An urgent
  -- ticket obeys only the configured limits.
  function endpoint.wait_for(s, limits, ticket)
    local time, wait = endpoint.time(s), 0
    if limits.max_calls and s.in_flight >= limits.max_calls then wait = POLL end
    if limits.rpm then wait = math.max(wait, s.next_request - time) end
    if limits.tpm then
      local is_full = s.tokens > 0 and s.tokens + ticket.tokens > limits.tpm
      wait = math.max(wait, s.next_tokens - time, is_full and STEP or 0)
    end
    if ticket.is_urgent then return wait end
    if s.hold then return math.max(wait, s.prober and STEP or s.next_probe - time) end
    return s.gap and math.max(wait, s.next_paced - time) or wait
  end

  -- Counts the ticket's call against the limits. It changes only the top-level fields of `s`.
  function endpoint.charge(s, limits, ticket)
    local time = endpoint.time(s)
    -- Time in which nobody waited is not made up for, as that would send a burst.
    local earliest = time - (s.was_waited_for and CATCH_UP or 0)
    s.in_flight = s.in_flight + 1
    if limits.rpm then s.next_request = math.max(s.next_request, earliest) + MINUTE / limits.rpm end
    if limits.tpm then
      s.next_tokens = math.max(s.next_tokens, time - TOKEN_BURST) + ticket.tokens * MINUTE / limits.tpm
      s.tokens, s.tokens_a_call = s.tokens + ticket.tokens, ticket.tokens
    end
    if ticket.is_urgent then return end
    if s.hold then
      s.prober, s.probed_at = ticket.worker, time
    elseif s.gap then
      s.next_paced, s.sent = math.max(s.next_paced, time - POLL) + s.gap, s.sent + 1
    end
  end

  -- The pace is a least gap between calls. Answers of 429 set it, and it narrows with time: by 1% a step for the next
  -- `s.gentle_steps`, to stay near a limit that was just found, then by half each second, until it is gone.
  local function set_pace(s, gap, gentle_steps)
    local time = endpoint.time(s)
    s.gap, s.gentle_steps, s.stepped, s.next_paced = gap, gentle_steps, time, time + gap
    s.pace, s.sent, s.paced_since, s.extra_wait, s.held_for = s.pace + 1, 0, time, nil, nil
  end

  function endpoint.quicken(s)
    while s.gap and not s.hold and endpoint.time(s) - s.stepped >= math.max(s.gap, STEP) do
      s.stepped, s.gentle_steps = s.stepped + math.max(s.gap, STEP), s.gentle_steps - 1
      s.gap = s.gap * (s.gentle_steps >= 0 and 0.99 or 0.84)
      if s.gap < 0.2 then s.gap, s.measured = nil, nil end
    end
  end

  -- Starts or continues a hold. The longer it has lasted, the longer the wait for the next probe.
  function endpoint.hold(s, hold)
    local time = endpoint.time(s)
    if not s.hold then s.held_since, s.wanted_at = time, time end
    s.hold = hold
    s.next_probe = time + math.max(STEP, math.min((time - s.held_since) / 4, 5000), hold.retry_after * 1000)
  end

  function endpoint.end_hold(s)
    if s.hold.kind == 'limit' and s.gap then
      -- The hold stays part of the time over which the next 429 measures the rate.
      local since = s.paced_since
      set_pace(s, s.gap, math.max(s.gentle_steps, GENTLE_STEPS))
      s.paced_since, s.sent, s.held_for = since, 1, endpoint.time(s) - s.held_since
    else
      set_pace(s, STEP, 0)
      s.measured = nil
    end
    s.hold, s.prober = nil, nil
  end

  -- Sets the pace after answers of 429. Only those for calls sent at the current pace count, so a burst counts once.
  function endpoint.note_refusals(s, refusals)
    if s.hold then return end
    if not s.gap then return set_pace(s, 1000 / math.max(10, refusals.sent_last_second), GENTLE_STEPS) end
    local accepted = s.sent
    for _, pace in ipairs(refusals.paces) do accepted = accepted - (pace == s.pace and 1 or 0) end
    if accepted == s.sent then return end
    if accepted <= 0 then
      -- A limit per second frees up in a moment, so a few short waits come before a hold.
      s.extra_wait, s.pace, s.sent = 2 * (s.extra_wait or s.gap / 2), s.pace + 1, 0
      s.next_paced, s.stepped = endpoint.time(s) + s.extra_wait, endpoint.time(s) + s.extra_wait
      return s.extra_wait > 2 * STEP and endpoint.hold(s, refusals.latest)
    end
    -- The provider has just shown how many calls it takes in this time. Earlier such measures count too, each half as
    -- much as the next, so that a stray 429 does not slow the fleet much.
    local span, earlier = endpoint.time(s) - s.paced_since, s.measured or {time = 0, calls = 0}
    s.measured = {time = span + earlier.time / 2, calls = accepted + earlier.calls / 2}
    -- Some of that time went unused, so the pace aims higher: a 429 costs little, while a pace under the limit wastes
    -- capacity for good.
    local aim = 0.8 * s.measured.time / s.measured.calls
    -- A limit that allows no burst refuses every second or third call of a pace that is even a little too fast.
    local least = (accepted <= 2 and 1.1 or 0.95) * s.gap
    -- Only a hold shows that the pace was far over the limit. It also shows how long the limit's window is, and so how
    -- long the pace must stay near the limit.
    local gap = math.max(least, math.min(aim, (s.held_for and 8 or 1.2) * s.gap))
    local gentle_time = 4 * math.min(s.held_for or 0, MINUTE)
    set_pace(s, gap, math.max(GENTLE_STEPS, math.floor(gentle_time / math.max(gap, STEP))))
    s.next_paced = endpoint.time(s) + gap / 2
  end

  -- Returns how many calls the endpoint takes in a second, roughly, and what limits it. Returns nil if nothing does.
  local function capacity(s, waits)
    local limits, least, cause = s.limits, math.huge, nil
    local function consider(rate, name)
      if rate < least then least, cause = rate, name end
    end
    if limits.rpm then consider(limits.rpm / 60, 'rpm') end
    if limits.tpm then consider(limits.tpm / 60 / math.max(s.tokens_a_call or 1000, 1), 'tpm') end
    if limits.max_calls then consider(limits.max_calls / 2, 'max_calls') end
    if s.gap and waits and endpoint.time(s) - s.heard < STALE then consider(1000 / s.gap, 'pace') end
    if cause then return least, cause end
  end

  -- Rollouts start on credit, which grows with the endpoint's capacity and with each call that it is sent. The credit
  -- covers the calls of the time that a rollout takes to start, and two seconds more.
  local function credit(s, rate)
    local most, time = math.max(4, rate * (2 + s.lead)), endpoint.time(s)
    return math.min(most, (s.credit or most) + rate * (time - (s.credit_at or time)) / 1000), most
  end

  function endpoint.add_credit(s, amount)
    local rate = capacity(s, true)
    if rate then s.credit, s.credit_at = credit(s, rate) + amount, endpoint.time(s) end
    return rate
  end

  local function describe_limit(run, used, s, cause)
    if cause == 'pace' then
      return string.format('%s answered 429 or failed, so calls are paced at %.0f a minute', used.name, 60000 / s.gap)
    end
    local is_own = used.limits and used.limits[cause] == s.limits[cause]
    local origin = not is_own and s.limited_by ~= run and ', set by run ' .. s.limited_by or ''
    return string.format('%s is at its limit, %s = %.0f%s', used.name, cause, s.limits[cause], origin)
  end

  -- Returns how many of the run's rollouts its endpoints let start now, and what its calls wait for, or ''. A third
  -- value is true in an outage.
  function endpoint.room(run)
    local free, why = math.huge, ''
    for _, used in ipairs(endpoint.of_run(run)) do
      local s = endpoint.load(used.id)
      if s then
        if endpoint.time(s) - s.limits_at > 1000 then endpoint.gather_limits(s) end
        local is_fresh = endpoint.time(s) - s.heard < STALE
        if s.hold and is_fresh and used.waits then
          local what = s.hold.kind == 'outage' and 'an outage' or 'a rate limit'
          return 0, 'waiting out ' .. what .. ' of ' .. used.name .. ': ' .. s.hold.reason, s.hold.kind == 'outage'
        end
        local rate, cause = capacity(s, used.waits)
        if rate then
          local starts, most = credit(s, rate)
          local waiting = is_fresh and s.waiting or 0
          free = math.min(free, waiting >= most and 0 or math.floor(starts))
          if waiting > 0 or starts < 1 then why = describe_limit(run, used, s, cause) end
        end
      end
    end
    return free, why
  end

  function endpoint.note_start(run)
    for _, used in ipairs(endpoint.of_run(run)) do
      local s = endpoint.load(used.id)
      if s and endpoint.add_credit(s, -1) then endpoint.save(s) end
    end
  end
end
