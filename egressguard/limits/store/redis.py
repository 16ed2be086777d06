"""The store on Valkey or Redis, for replicas. It needs the extra `egressguard[redis]`."""

import itertools
import json
import os
from collections.abc import Sequence

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from egressguard.limits.store.claims import LEASE_MS, TIMEOUT_SECONDS, Answer, Answers, Claim, StoreError

# The number is the version of the layout.
_PREFIX = "egressguard:1:"
# Longer than a guard takes to notice that the server is new: a heartbeat and a timeout.
_REFILL_MS = 3000

# A budget is a hash. Each guard's field holds the number of its call, and a list of {time, amount}.
_SETTLE = """
local guard, call, lease, refill = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
-- An idle guard writes nothing, so it would not otherwise notice that a failover has demoted its server.
if not string.find(redis.call('INFO', 'replication'), 'role:master', 1, true) then
  return redis.error_reply('READONLY it is a replica, and the guard needs the primary')
end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- After a restart or a failover the data may be there and still be old, so we go by the server's own id.
local server = string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')
local known = redis.call('HMGET', KEYS[1], 'server', 'since')
local epoch = tonumber(known[2])
if known[1] ~= server or epoch > now then
  epoch = now
  redis.call('HSET', KEYS[1], 'server', server, 'since', now)
end
local granting = now >= epoch + refill

local answers = {}
for number, claim in ipairs(cjson.decode(ARGV[5])) do
  local key, _, size, window, spent, held, least, most = KEYS[number + 1], unpack(claim)
  local used, oldest, overtaken = held, now, false
  local function count(account)
    local live = false
    for _, each in ipairs(account) do
      if each[1] > now - window then
        used, oldest, live = used + each[2], math.min(oldest, each[1]), true
      end
    end
    return live
  end

  for _, each in ipairs(spent) do each[1] = now - each[1] end
  count(spent)
  local fields = redis.call('HGETALL', key)
  for at = 1, #fields, 2 do
    local its_call, account = cmsgpack.unpack(fields[at + 1])
    if fields[at] == guard then
      -- A call that timed out can still arrive, after a later one.
      overtaken = its_call > call
    elseif not count(account) then
      redis.call('HDEL', key, fields[at])
    end
  end

  local free = math.max(0, size - used)
  local granted = granting and free >= least and math.min(most, free) or 0
  if held + granted > 0 then table.insert(spent, {now + lease, held + granted}) end
  if not overtaken then
    if #spent == 0 then
      redis.call('HDEL', key, guard)
    else
      redis.call('HSET', key, guard, cmsgpack.pack(call, spent))
      redis.call('PEXPIRE', key, math.max(redis.call('PTTL', key), spent[#spent][1] + window - now))
    end
  end
  answers[number] = {granted, free - granted, oldest + window - now}
end
return {epoch, granting and 1 or 0, answers}
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        """Does not connect yet. Raises StoreError."""
        self._guard = os.urandom(8).hex()
        self._calls = itertools.count()
        try:
            self._server = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            # This finds an option in the URL that the client does not know.
            self._server.connection_pool.make_connection()
        except (ValueError, TypeError, redis.RedisError):
            raise StoreError("its URL has a port, a database or an option that is not valid") from None
        self._script = self._server.register_script(_SETTLE)

    def settle(self, claims: Sequence[Claim]) -> Answers:
        keys = [_PREFIX + key for key in ("epoch", *(claim.key for claim in claims))]
        arguments: list[str | int] = [
            self._guard,
            next(self._calls),
            LEASE_MS,
            _REFILL_MS,
            json.dumps(claims),
        ]
        try:
            try:
                epoch, granting, answers = self._script(keys, arguments)
            except redis.ResponseError:
                # After a planned failover, the old primary keeps our connection open and answers with
                # errors. A new connection goes to the new primary, and repeating a call does no harm.
                self._server.connection_pool.disconnect()
                epoch, granting, answers = self._script(keys, arguments)
        except (redis.RedisError, OSError) as error:
            raise StoreError(str(error)) from None
        return Answers(epoch, bool(granting), [Answer(*answer) for answer in answers])

    def close(self) -> None:
        self._server.close()
