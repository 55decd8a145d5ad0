"""One address for several replicas, as a Kubernetes Service gives."""

import itertools

from support.proxy import Proxy


class Balancer(Proxy):
    """Each connection goes to the next replica. Unlike a Service, it never removes a dead replica."""

    def __init__(self, addresses):
        self._targets = itertools.cycle([("127.0.0.1", int(address.split(":")[1])) for address in addresses])
        super().__init__(addresses[0])

    @property
    def _target(self):
        return next(self._targets)

    @_target.setter
    def _target(self, first):
        pass
