-- What the fleet shares about remote boxes: whose turn it is to create one, and which workers have any.

do
  local OWNERS = 'rollstream:.owners' -- hash: the owner label of a worker's boxes -> their Owner as JSON
  local FORGET_AFTER = 31 * 24 * 3600 * 1000 -- no box has a longer lifetime
  local CLAIM = 20000 -- a worker has this long to remove a dead worker's boxes, before another may try

  -- Notes that the worker has boxes under that label, and takes a turn to create one (SessionClient.box_turn). Returns
  -- the milliseconds until the turn comes. If it is sent twice, a turn goes unused.
  function transitions.box_turn(a)
    proceed_when_full()
    local owner = {owner = a.owner, worker = a.worker, table = a.table, fingerprint = a.fingerprint, seen = now}
    call('HSET', OWNERS, a.owner, cjson.encode(owner))
    local turns = 'rollstream:.box-turns:' .. a.fingerprint
    local turn = math.max(tonumber(call('GET', turns)) or 0, now)
    call('SET', turns, string.format('%.3f', turn + a.interval), 'PX', math.ceil(turn + a.interval - now) + 1)
    return math.floor(turn - now)
  end

  -- Returns the Owners whose workers are gone, except those in `a.skip`, and keeps other workers from them for a while
  -- (SessionClient.dead_owners).
  function transitions.dead_owners(a)
    proceed_when_full()
    local found = {}
    for label, described in pairs(as_table(call('HGETALL', OWNERS))) do
      local owner = cjson.decode(described)
      if now - owner.seen > FORGET_AFTER then
        call('HDEL', OWNERS, label)
      elseif call('HEXISTS', WORKERS, owner.worker) == 0 and not a.skip[label] and now > (owner.claimed or 0) then
        owner.claimed = now + CLAIM
        found[#found + 1] = cjson.encode(owner)
        call('HSET', OWNERS, label, found[#found])
      end
    end
    return found
  end

  -- Forgets an owner whose boxes are gone, unless its worker has asked for another since (SessionClient.forget_owner).
  function transitions.forget_owner(a)
    proceed_when_full()
    local described = call('HGET', OWNERS, a.owner)
    if described and (not a.seen or cjson.decode(described).seen == a.seen) then call('HDEL', OWNERS, a.owner) end
  end
end
