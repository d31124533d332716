"""``queues import``: moving the waiting tasks of a Redis or RabbitMQ broker to this one."""
