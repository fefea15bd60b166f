"""Restarts a kubelet through the client that openapi-python-client made of the document: IDENTITY ADDRESS."""

import ssl
import sys
import time

from nodeagent_client import Client
from nodeagent_client.api.default import get_operation, get_status, submit_operation
from nodeagent_client.models import Operation, OperationRequest, ServiceAction, ServiceIntent, State, Unit

identity, address = sys.argv[1:]
tls = ssl.create_default_context(cafile=f"{identity}/ca.crt")
tls.load_cert_chain(f"{identity}/tls.crt", f"{identity}/tls.key")
client = Client(base_url=f"https://{address}:10280", verify_ssl=tls, timeout=30)


def kubelet_pid() -> int:
    return next(s.pid for s in get_status.sync(client=client).services if s.unit == Unit.KUBELET)


before = kubelet_pid()
intent = ServiceIntent(kind="service", action=ServiceAction.RESTART, unit=Unit.KUBELET)
operation = submit_operation.sync(client=client, body=OperationRequest(intent=intent))
assert isinstance(operation, Operation), operation
for _ in range(300):
    operation = get_operation.sync(operation.id, client=client)
    if operation.state != State.RUNNING:
        break
    time.sleep(0.2)
print(operation.state, "restarted" if kubelet_pid() != before else "not restarted")
