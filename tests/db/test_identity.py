from celery_workhorse.db.database import Database
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.options import Options


def test_the_server_decides_whether_two_urls_are_one_database(postgres, database_url, sql):
    database = Database.at(database_url)
    assert is_same_database(database, Database.at(f"{database_url}&application_name=other"))
    assert not is_same_database(database, Database.at(postgres.url()))
    assert not is_same_database(database, Database.at(database_url, Options(schema="other")))
    assert sql.execute("SELECT to_regnamespace('workhorse')").fetchone() == (None,)
