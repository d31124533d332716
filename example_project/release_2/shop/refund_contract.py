"""What `contracts scaffold refunds.issue --lock FILE` printed, with its two steps completed."""

from celery_workhorse import Contract, Version


def migrate(payload):
    """From a call of version 1 to one of version 2."""
    payload["cents"] = payload.pop("euros") * 100
    return payload


def downgrade(payload):
    """From a call of version 2 to one of version 1."""
    payload["euros"] = payload.pop("cents") // 100
    return payload


CONTRACT = Contract(
    Version(
        1,
        payload={
            "type": "object",
            "properties": {
                "order_id": {"type": "integer"},
                "euros": {"type": "integer"},
            },
            "required": ["order_id", "euros"],
            "additionalProperties": False,
        },
        parameters=["order_id", "euros"],
    ),
    Version(
        2,
        payload={
            "type": "object",
            "properties": {
                "order_id": {"type": "integer"},
                "cents": {"type": "integer"},
            },
            "required": ["order_id", "cents"],
            "additionalProperties": False,
        },
        result={"type": "string"},
        parameters=["order_id", "cents"],
        migrate=migrate,
        downgrade=downgrade,
    ),
    # The workers of the release before can run these calls. Remove this once they are gone.
    current=1,
    # Logs what it would refuse, and lets it pass. Remove this once the log stays quiet.
    enforce=False,
)
