-- RQ's own keys. Writing them here makes admission and the start of a job atomic with our state.

local RQ, STAMP = ARGV[2] .. ':', ARGV[3]
local JOB_FUNCTION = 'rollstream.workers.session.rq_job.run_job'
local rq = {}

-- Names and rollouts may hold every character that RQ allows in an id, so the name's length says where it ends.
function rq.job_id(run, rollout) return table.concat({run, rollout, get(run, 'uid'), #run}, '-') end

-- Returns the run, its uid and the rollout; or nil for another program's job.
function rq.parse(id)
  local both, uid, length = string.match(id, '^(.+)%-(%x+)%-(%d%d?%d?)$')
  if both then return string.sub(both, 1, length), uid, string.sub(both, length + 2) end
end

function rq.queue_key(queue) return RQ .. 'queue:' .. queue end

-- `rq info` marks a job as failed when its lease looks expired on the caller's clock; our leases alone decide.
local function clear_failure(queue, id)
  if call('ZREM', RQ .. 'failed:' .. queue, id) == 1 then
    call('DEL', RQ .. 'results:' .. id)
    call('HSET', RQ .. 'job:' .. id, 'status', 'started')
  end
end

function rq.enqueue(run, rollout, push)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  local job = cjson.encode({v = tonumber(get(run, 'v')), run = run, id = id})
  clear_failure(queue, id)
  call('DEL', RQ .. 'job:' .. id)
  call('HSET', RQ .. 'job:' .. id, 'data', '["' .. JOB_FUNCTION .. '",null,[' .. job .. '],{}]',
    'description', run .. ' ' .. rollout, 'origin', queue, 'status', 'queued', 'created_at', STAMP,
    'enqueued_at', STAMP, 'timeout', -1, 'result_ttl', 0)
  call('SADD', RQ .. 'queues', rq.queue_key(queue))
  call(push, rq.queue_key(queue), id)
end

function rq.renew(run, rollout, token, expiry)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  clear_failure(queue, id)
  call('ZADD', RQ .. 'wip:' .. queue, math.ceil(expiry / 1000), id .. ':' .. token)
end

-- `stock` says that a stock RQ worker has dequeued the job, and will delete it.
function rq.start(run, rollout, worker, stock)
  local id = rq.job_id(run, rollout)
  call('LREM', rq.queue_key(get(run, 'queue')), 1, id)
  call('HSET', RQ .. 'job:' .. id, 'status', 'started', 'started_at', STAMP, 'worker_name', worker)
  if stock then call('HSET', RQ .. 'job:' .. id, 'rollstream_stock', 1) end
end

function rq.remove(run, rollout, token)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  clear_failure(queue, id)
  if token then
    call('ZREM', RQ .. 'wip:' .. queue, id .. ':' .. token)
  else
    call('LREM', rq.queue_key(queue), 0, id)
  end
  call('EXPIRE', RQ .. 'job:' .. id, 60 * call('HEXISTS', RQ .. 'job:' .. id, 'rollstream_stock'))
end

-- Another program's job is never read, let alone run. It goes where `rq requeue` finds it.
function rq.refuse(queue, id)
  call('LREM', rq.queue_key(queue), 1, id)
  if call('EXISTS', RQ .. 'job:' .. id) == 1 then
    call('HSET', RQ .. 'job:' .. id, 'status', 'failed', 'ended_at', STAMP,
      'exc_info', 'A rollstream worker runs only rollstream jobs. Put this job on another queue.')
    call('ZADD', RQ .. 'failed:' .. queue, '+inf', id)
  end
end

function rq.register(worker, lease)
  local worker_key = RQ .. 'worker:' .. worker.name
  call('HSETNX', worker_key, 'birth', STAMP)
  call('HSET', worker_key, 'last_heartbeat', STAMP, 'queues', worker.queue, 'pid', worker.pid,
    'hostname', worker.host, 'state', worker.busy > 0 and 'busy' or 'idle')
  call('PEXPIRE', worker_key, lease)
  call('SADD', RQ .. 'workers', worker_key)
  call('SADD', RQ .. 'workers:' .. worker.queue, worker_key)
end

function rq.unregister(worker)
  local worker_key = RQ .. 'worker:' .. worker.name
  call('DEL', worker_key)
  call('SREM', RQ .. 'workers', worker_key)
  call('SREM', RQ .. 'workers:' .. worker.queue, worker_key)
end

function rq.count(worker_name, succeeded)
  local worker_key = RQ .. 'worker:' .. worker_name
  if call('EXISTS', worker_key) == 1 then
    call('HINCRBY', worker_key, succeeded and 'successful_job_count' or 'failed_job_count', 1)
  end
end
