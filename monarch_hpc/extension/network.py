"""This host's addresses, and ports that respect `$MONARCH_PORTS`."""

from monarch_hpc.runtime.base.network import (
    AddrType,
    interface_of,
    is_routable,
    join_port,
    listen,
    own_ips,
    reachable_ip,
    reserve_port,
    resolve,
)
