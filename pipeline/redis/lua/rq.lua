-- Writes RQ's own keys (queues, jobs, registries and workers), so that RQ's tools can show and run our jobs. Writing
-- them in this script makes admitting and starting a job atomic with the change to our own state.

local RQ, STAMP = ARGV[2] .. ':', ARGV[3]
local JOB_FUNCTION = 'rollstream.workers.session.rq_job.run_job'
local rq = {}

-- A job's id is RUN-ROLLOUT-UID-LENGTH. Run names and rollout ids may contain every character that RQ allows in an id,
-- so no separator is safe. LENGTH is the length of the run's name, and tells `parse` where the name ends.
function rq.job_id(run, rollout) return table.concat({run, rollout, get(run, 'uid'), #run}, '-') end

-- Returns the run, its uid and the rollout from a job's id, or nil if the id is another program's.
function rq.parse(id)
  local both, uid, length = string.match(id, '^(.+)%-(%x+)%-(%d%d?%d?)$')
  if both then return string.sub(both, 1, length), uid, string.sub(both, length + 2) end
end

function rq.queue_key(queue) return RQ .. 'queue:' .. queue end

-- Undoes a failure that RQ recorded. `rq info` marks a job as failed when it looks overdue on the caller's clock,
-- but only our own leases decide whether a job is lost.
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

-- Records the attempt in RQ's registry of started jobs, until `expiry`.
function rq.renew(run, rollout, token, expiry)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  clear_failure(queue, id)
  call('ZADD', RQ .. 'wip:' .. queue, math.ceil(expiry / 1000), id .. ':' .. token)
end

-- Marks the job as started. `stock` means that a plain `rq worker` dequeued the job, and will delete it when it ends.
function rq.start(run, rollout, worker, stock)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  call('LREM', rq.queue_key(queue), 1, id)
  call('HSET', RQ .. 'job:' .. id, 'status', 'started', 'started_at', STAMP, 'worker_name', worker)
  if stock then call('HSET', RQ .. 'job:' .. id, 'rollstream_stock', 1) end
end

-- Removes a running job (pass its `token`) or a queued one. The job's hash is deleted at once, unless a plain `rq
-- worker` is running it: then it stays for 60 s, so that the worker can finish with it.
function rq.remove(run, rollout, token)
  local queue, id = get(run, 'queue'), rq.job_id(run, rollout)
  clear_failure(queue, id)
  if token then
    call('ZREM', RQ .. 'wip:' .. queue, id .. ':' .. token)
  else
    call('LREM', rq.queue_key(queue), 1, id)
  end
  call('EXPIRE', RQ .. 'job:' .. id, 60 * call('HEXISTS', RQ .. 'job:' .. id, 'rollstream_stock'))
end

-- Moves a job that is not ours to RQ's failed registry, where `rq requeue` finds it. Its data is never read or run.
function rq.refuse(queue, id)
  call('LREM', rq.queue_key(queue), 1, id)
  if call('EXISTS', RQ .. 'job:' .. id) == 1 then
    call('HSET', RQ .. 'job:' .. id, 'status', 'failed', 'ended_at', STAMP,
      'exc_info', 'A rollstream worker runs only rollstream jobs. Put this job on another queue.')
    call('ZADD', RQ .. 'failed:' .. queue, '+inf', id)
  end
end

-- Lists a session worker among RQ's workers, so that `rq info` shows it.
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
