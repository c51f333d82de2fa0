-- Grants model calls their turns at an endpoint that has a limit, a pace or a hold (see endpoints.lua).
--
-- A waiting call has a ticket in the endpoint's sorted set, oldest rollout first. A worker is granted only its own
-- tickets, and the capacity that earlier tickets of other workers need is left for them.

do
  local TICKETS_READ = 256
  local UNHEARD = 2000 -- a worker that has not reported for this long loses its tickets, and adds them again later
  local GONE = 10000   -- a worker that has not reported for this long has no calls in flight
  local LONGEST_PROBE = 60000

  local function tickets_key(s) return endpoint.key(s.id) .. ':tickets' end

  -- Notes the sender's report, forgets dead workers, and adds up the calls of the others.
  local function count_calls(s, worker, report, number)
    local time = endpoint.time(s)
    local sender = s.workers[worker] or {}
    -- If nobody has reported for a while, Redis was away, and that says nothing about the workers.
    for _, other in pairs(time - s.heard > GONE / 2 and s.workers or {}) do other.spared = time end
    sender.heard, sender.number, sender.in_flight, sender.waiting = time, number, report.in_flight, report.waiting
    s.workers[worker], s.heard, s.in_flight, s.waiting = sender, time, 0, 0
    for name, other in pairs(s.workers) do
      if time - math.max(other.heard, other.spared or 0) > GONE then
        s.workers[name] = nil
      else
        s.in_flight = s.in_flight + other.in_flight
        s.waiting = s.waiting + (time - other.heard < UNHEARD and other.waiting or 0)
      end
    end
  end

  local function is_heard(s, worker) return s.workers[worker] and s.heard - s.workers[worker].heard < UNHEARD end

  local function apply_news(s, limits, report)
    for _, correction in ipairs(limits.tpm and report.corrections or {}) do
      endpoint.correct_tokens(s, limits, correction[2], s.heard - correction[1] * 1000)
    end
    if report.lead then s.lead = s.lead + (report.lead - s.lead) / 4 end
    if report.recovery and s.hold then
      endpoint.end_hold(s)
      if report.recovery == 'answered' then s.recoveries = s.recoveries + 1 end
    end
    if report.hold then endpoint.hold(s, report.hold) end
    if report.refusals then endpoint.note_refusals(s, report.refusals) end
  end

  -- Lets another probe go once the last one has ended. Ends a hold that nobody waits for, since no probe would end it.
  local function tend_hold(s, worker, report)
    local has_ended = s.prober == worker and not report.is_probing
    if s.prober and (has_ended or not is_heard(s, s.prober) or s.heard - s.probed_at > LONGEST_PROBE) then
      s.prober = nil
    end
    if s.heard - s.wanted_at > UNHEARD then return endpoint.end_hold(s) end
    if s.waiting > 0 or s.prober then s.wanted_at = s.heard end
  end

  -- Fills in `granted`, `probe` and `wait` of the reply.
  local function grant(s, limits, worker, reply)
    local planned, granted, behind, wait = {}, {}, 0, nil
    s.tokens = limits.tpm and endpoint.tokens_in_last_minute(s) or 0
    for field, value in pairs(s) do planned[field] = value end
    for _, text in ipairs(call('ZRANGE', tickets_key(s), 0, TICKETS_READ - 1)) do
      local owner, tokens, kind = string.match(text, '^(.*) %d+ (%d+) (%a+)$')
      local ticket = {worker = owner, tokens = tonumber(tokens), is_urgent = kind == 'urgent'}
      local needed = wait or endpoint.wait_for(planned, limits, ticket)
      if not is_heard(s, owner) then
        call('ZREM', tickets_key(s), text)
      elseif needed > 0 then
        wait, behind = needed, behind + 1
        if owner == worker or behind > 16 then break end
      else
        endpoint.charge(planned, limits, ticket)
        if owner == worker then
          if s.hold and not ticket.is_urgent then reply.probe = text end
          if limits.tpm then endpoint.count_tokens(s, ticket.tokens, s.heard) end
          endpoint.charge(s, limits, ticket)
          call('ZREM', tickets_key(s), text)
          granted[#granted + 1] = text
        end
      end
    end
    s.workers[worker].in_flight = s.workers[worker].in_flight + #granted
    s.workers[worker].waiting = math.max(0, s.workers[worker].waiting - #granted)
    s.waiting = math.max(0, s.waiting - #granted)
    s.was_waited_for = s.waiting > 0 and not s.hold
    endpoint.add_credit(s, #granted)
    -- A worker whose tickets are further back asks less often.
    reply.granted, reply.wait = #granted > 0 and granted or nil, wait and wait * (1 + (behind - 1) / 4) / 1000
  end

  -- Returns a QueueState as JSON.
  local function sync_queue(a, report)
    local s = endpoint.load(report.id, report.limits or report.hold or report.refusals)
    if not s then return '{"is_open": true}' end
    -- A request that is sent again after a lost reply must not count its news twice.
    local is_repeated = s.workers[a.worker] and s.workers[a.worker].number == a.number
    count_calls(s, a.worker, report, a.number)
    if s.heard - s.limits_at > 1000 then endpoint.gather_limits(s) end
    local limits = endpoint.stricter(s.limits, report.limits or {})
    endpoint.quicken(s)
    if s.hold then tend_hold(s, a.worker, report) end
    if not is_repeated then apply_news(s, limits, report) end
    local reply = {hold = s.hold, pace = s.gap and s.pace, recoveries = s.recoveries}
    reply.is_open = not (s.hold or s.gap or next(limits))
    for _, text in ipairs(report.remove) do call('ZREM', tickets_key(s), text) end
    if not reply.is_open then
      for _, ticket in ipairs(report.add) do call('ZADD', tickets_key(s), ticket[1], ticket[2]) end
      if #report.add > 0 then call('PEXPIRE', tickets_key(s), GONE) end
      grant(s, limits, a.worker, reply)
    end
    endpoint.save(s)
    return cjson.encode(reply)
  end

  -- Takes a worker's reports on its runs' accounts and on its queues, and returns the state of each (CallsClient.sync).
  function transitions.sync_calls(a)
    proceed_when_full()
    record_accounts(a)
    local accounts, queues = {}, {}
    for i, account in ipairs(a.accounts) do
      note_caller(a, account)
      accounts[i] = describe_account(account, a.stage)
    end
    for i, report in ipairs(a.queues) do queues[i] = sync_queue(a, report) end
    return {accounts, queues}
  end
end
