package main

import (
	"context"
	"sync"

	"github.com/apache/rocketmq-client-go/v2/admin"
)

var sharedAdmin = sync.OnceValues(func() (admin.Admin, error) {
	return admin.NewAdmin(admin.WithResolver(resolver()))
})

func putTopic(r request) (any, error) {
	a, err := sharedAdmin()
	if err != nil {
		return nil, err
	}
	return nil, a.CreateTopic(context.Background(),
		admin.WithTopicCreate(r.Topic),
		admin.WithBrokerAddrCreate(r.Address),
		admin.WithReadQueueNums(r.Queues),
		admin.WithWriteQueueNums(r.Queues))
}

func queueCount(r request) (any, error) {
	a, err := sharedAdmin()
	if err != nil {
		return nil, err
	}
	queues, err := a.FetchPublishMessageQueues(context.Background(), r.Topic)
	return len(queues), err
}

func deleteTopic(r request) (any, error) {
	a, err := sharedAdmin()
	if err != nil {
		return nil, err
	}
	return nil, a.DeleteTopic(context.Background(),
		admin.WithTopicDelete(r.Topic),
		admin.WithBrokerAddrDelete(r.Address),
		admin.WithNameSrvAddr([]string{nameserver}))
}
