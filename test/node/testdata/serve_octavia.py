"""Runs Octavia's API and its worker in one process, where they need no broker."""
import os
import sys
import threading
import time
from wsgiref import simple_server

from octavia.api import app
from octavia.common import constants, rpc
from octavia.controller.queue.v2 import endpoints
from octavia.db import api, base_models
from oslo_config import cfg
import oslo_messaging

wsgi = app.setup_app(argv=sys.argv)
# Octavia's migrations do not run on SQLite, and would also fill the tables of valid values.
api._FACADE = api.db_session.EngineFacade.from_config(cfg.CONF, sqlite_fk=False)
base_models.BASE.metadata.create_all(api.get_engine())
database = threading.Lock()  # SQLite takes one writer.


class Worker:
    """Starts each job late, so that clients meet the pending states, and none while the file $HOLD exists."""
    jobs = endpoints.Endpoints()
    target = jobs.target

    def __getattr__(self, name):
        job = getattr(self.jobs, name)

        def run(*args, **kwargs):
            time.sleep(0.1)
            while os.path.exists(os.environ['HOLD']):
                time.sleep(0.05)
            with database:
                job(*args, **kwargs)
        return run


def serve(environ, start_response):
    with database:
        return list(wsgi(environ, start_response))


rpc.get_server(oslo_messaging.Target(topic=constants.TOPIC_AMPHORA_V2, server='test'), [Worker()]).start()
simple_server.make_server('127.0.0.1', 9876, serve).serve_forever()
