from django.db import connection
from django.http import HttpResponse
from django.urls import path

from tests.contrib.django_project.tasks import ship


def order(request, number):
    result = ship.delay(number)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO orders VALUES (%s)", [number])
    return HttpResponse(result.id)


urlpatterns = [path("order/<int:number>", order)]
