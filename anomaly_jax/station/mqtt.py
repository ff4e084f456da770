"""Publishes verdicts and alarms to an MQTT broker."""

import json
import logging
from urllib.parse import unquote, urlsplit

from anomaly_jax.data.video.live import without_secrets
from anomaly_jax.errors import UserError
from anomaly_jax.station.parts import Record
from anomaly_jax.system.extras import import_extra

log = logging.getLogger(__name__)

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_DEFAULT_TOPIC = "inspection"
_MOST_QUEUED = 10_000
"""So many messages wait while the broker is away. Later ones are only in the store."""


class Mqtt:
    """Connects in the background, and again after every loss.

    Args:
        url: `mqtt[s]://[user:password@]host[:port][/topic]`.
    """

    def __init__(self, url: str) -> None:
        paho = import_extra("paho.mqtt.client", "serve")
        self._name, self._is_lost = without_secrets(url), False
        try:
            parts = urlsplit(url)
            port = parts.port or _PORTS[parts.scheme]
            self._topic = unquote(parts.path).strip("/") or _DEFAULT_TOPIC
            if (
                parts.scheme not in _PORTS
                or not parts.hostname
                or "#" in url
                or set("+#@") & set(self._topic)
            ):
                raise ValueError
        except (ValueError, KeyError):
            raise UserError(
                "--mqtt must be like mqtt://[user:password@]host[:port][/topic], or mqtts://…"
            ) from None
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{self._topic}/status", "offline", qos=1, retain=True)
        client.max_queued_messages_set(_MOST_QUEUED)
        client.reconnect_delay_set(1, 5)
        client.on_connect = lambda _client, _data, _flags, reason, _properties: self._connected(reason)
        client.on_connect_fail = lambda *_: self._lost("it cannot be reached")
        client.connect_async(parts.hostname, port)
        client.loop_start()

    @property
    def is_connected(self) -> bool:
        return bool(self._client.is_connected())

    def _lost(self, reason: object) -> None:
        if not self._is_lost:
            log.warning(
                "No connection to %s (%s). The messages wait, and it keeps trying", self._name, reason
            )
        self._is_lost = True

    def _connected(self, reason: object) -> None:
        if getattr(reason, "is_failure", False):
            self._lost(reason)
            return
        self._is_lost = False
        log.info("Publishing to %s, under %s/", self._name, self._topic)
        self._client.publish(f"{self._topic}/status", "online", qos=1, retain=True)

    def verdict(self, record: Record) -> None:
        self._client.publish(f"{self._topic}/verdicts", json.dumps(record.as_json()), qos=1)

    def alarm(self, change: dict[str, object]) -> None:
        self._client.publish(f"{self._topic}/alarms", json.dumps(change), qos=1)

    def close(self) -> None:
        message = self._client.publish(f"{self._topic}/status", "offline", qos=1, retain=True)
        if self.is_connected and not message.rc:
            message.wait_for_publish(timeout=2)
        self._client.disconnect()
        self._client.loop_stop()
