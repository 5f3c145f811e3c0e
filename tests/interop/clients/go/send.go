package main

import (
	"context"
	"errors"
	"strings"
	"sync"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func producerOptions(name string) []producer.Option {
	return []producer.Option{
		producer.WithNsResolver(resolver()),
		producer.WithGroupName(name),
		producer.WithInstanceName(instance(name)),
	}
}

var sharedProducer = sync.OnceValues(func() (rocketmq.Producer, error) {
	p, err := rocketmq.NewProducer(producerOptions("go-producer")...)
	if err != nil {
		return nil, err
	}
	return p, p.Start()
})

func messages(r request) (all []*primitive.Message) {
	for _, fields := range r.Messages {
		m := primitive.NewMessage(r.Topic, []byte(fields.Body))
		m.WithTag(fields.Tag).WithKeys(strings.Fields(fields.Keys))
		for name, value := range fields.Properties {
			m.WithProperty(name, value)
		}
		all = append(all, m)
	}
	return all
}

func sendSync(batch ...*primitive.Message) (any, error) {
	p, err := sharedProducer()
	if err != nil {
		return nil, err
	}
	result, err := p.SendSync(context.Background(), batch...)
	if err != nil {
		return nil, err
	}
	if result.Status != primitive.SendOK {
		return nil, errors.New(result.String())
	}
	return object{
		"offset":    result.QueueOffset,
		"unique_id": result.MsgID,
		"offset_id": result.OffsetMsgID,
	}, nil
}

func send(r request) (any, error) {
	return sendSync(messages(r)...)
}

func sendDelayed(r request) (any, error) {
	return sendSync(messages(r)[0].WithDelayTimeLevel(1))
}

func sendOneway(r request) (any, error) {
	p, err := sharedProducer()
	if err != nil {
		return nil, err
	}
	return nil, p.SendOneWay(context.Background(), messages(r)...)
}

type alwaysCommit struct{}

func (alwaysCommit) ExecuteLocalTransaction(*primitive.Message) primitive.LocalTransactionState {
	return primitive.CommitMessageState
}

func (alwaysCommit) CheckLocalTransaction(*primitive.MessageExt) primitive.LocalTransactionState {
	return primitive.CommitMessageState
}

func sendTransaction(r request) (any, error) {
	p, err := rocketmq.NewTransactionProducer(alwaysCommit{}, producerOptions("go-transactor")...)
	if err != nil {
		return nil, err
	}
	if err := p.Start(); err != nil {
		return nil, err
	}
	defer p.Shutdown()
	_, err = p.SendMessageInTransaction(context.Background(), messages(r)[0])
	return nil, err
}
