-- Triggers, so that no route can miss them: a publish, an ending, a lost lease, a purge, a redrive.

CREATE OR REPLACE TRIGGER message_limits_insert BEFORE INSERT ON workhorse.message FOR EACH ROW
WHEN (NEW.limit_keys IS NOT NULL)
EXECUTE FUNCTION workhorse.wait_for_slots();

CREATE OR REPLACE TRIGGER message_limits_ready BEFORE UPDATE OF consumer, due_at ON workhorse.message FOR EACH ROW
WHEN (NEW.limit_keys IS NOT NULL AND NEW.consumer IS NULL AND NEW.due_at IS NULL)
EXECUTE FUNCTION workhorse.wait_for_slots();

CREATE OR REPLACE TRIGGER message_limits_update AFTER UPDATE OF consumer ON workhorse.message FOR EACH ROW
WHEN (OLD.limit_keys IS NOT NULL AND OLD.consumer IS NOT NULL AND NEW.consumer IS NULL)
EXECUTE FUNCTION workhorse.free_slots();

CREATE OR REPLACE TRIGGER message_limits_delete AFTER DELETE ON workhorse.message FOR EACH ROW
WHEN (OLD.limit_keys IS NOT NULL)
EXECUTE FUNCTION workhorse.free_slots();

CREATE OR REPLACE TRIGGER message_order_update AFTER UPDATE OF limit_keys ON workhorse.message FOR EACH ROW
WHEN (strpos(concat(OLD.limit_keys, NEW.limit_keys), 'o') > 0)
EXECUTE FUNCTION workhorse.change_order_keys();

CREATE OR REPLACE TRIGGER dead_letter_order_delete AFTER DELETE ON workhorse.dead_letter FOR EACH ROW
WHEN (strpos(OLD.limit_keys, 'o') > 0)
EXECUTE FUNCTION workhorse.free_held_keys();

CREATE OR REPLACE TRIGGER message_unique_insert AFTER INSERT ON workhorse.message FOR EACH ROW
WHEN (NEW.unique_keys IS NOT NULL)
EXECUTE FUNCTION workhorse.add_unique_task();

CREATE OR REPLACE TRIGGER message_unique_delete AFTER DELETE ON workhorse.message FOR EACH ROW
WHEN (OLD.unique_keys IS NOT NULL)
EXECUTE FUNCTION workhorse.free_unique_keys();
