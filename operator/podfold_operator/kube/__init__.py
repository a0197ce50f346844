"""Controller machinery: the API client, informers, the work queue, leader election and Events."""
