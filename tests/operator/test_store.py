from kvbaton.operator.store import Store

FAMILY = ("ns", "chat")


def service(version, name="chat", deployment="chat"):
    labels = {"kvbaton.io/deployment": deployment}
    metadata = {"name": name, "namespace": "ns", "resourceVersion": str(version), "labels": labels}
    return {"kind": "Service", "metadata": metadata}


def test_late_news_never_replaces_newer():
    store = Store(lambda family: None)
    store.put(service(10))
    store.put(service(9))
    store.drop(service(8))
    store.relist("Service", [], 7)
    assert store.family(FAMILY) == [service(10)]


def test_a_list_repairs_a_missed_deletion_and_says_so():
    woken = []
    store = Store(woken.append)
    store.put(service(1, "chat"), quietly=True)
    store.put(service(2, "chat-engines"), quietly=True)
    store.relist("Service", [service(2, "chat-engines")], 3)
    assert store.family(FAMILY) == [service(2, "chat-engines")]
    assert woken == [FAMILY]


def test_a_relabelled_object_wakes_the_resource_that_lost_it():
    woken = []
    store = Store(woken.append)
    store.put(service(1), quietly=True)
    store.put(service(2, deployment="other"))
    assert (store.family(FAMILY), woken[0]) == ([], FAMILY)


def test_a_list_that_a_deletion_has_overtaken_does_not_bring_the_object_back():
    store = Store(lambda family: None)
    store.put(service(1))
    store.drop(service(3))
    store.relist("Service", [service(1)], 2)
    assert store.family(FAMILY) == []
    store.put(service(4))
    assert store.family(FAMILY) == [service(4)]
