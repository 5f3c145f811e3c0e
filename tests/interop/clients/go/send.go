package main

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

const requestTimeout = 3 * time.Second

// A source gives a running producer.
type source = func() (rocketmq.Producer, error)

var (
	sharedProducer = onFirstUse("go-producer")
	keyedProducer  = onFirstUse("go-keyed", producer.WithQueueSelector(producer.NewHashQueueSelector()))
)

func producerOptions(group, instanceName string, more ...producer.Option) []producer.Option {
	return append(more,
		producer.WithNsResolver(resolver()),
		producer.WithGroupName(group),
		producer.WithInstanceName(instanceName))
}

func onFirstUse(group string, options ...producer.Option) source {
	return sync.OnceValues(func() (rocketmq.Producer, error) {
		p, err := rocketmq.NewProducer(producerOptions(group, instance(group), options...)...)
		if err != nil {
			return nil, err
		}
		return p, p.Start()
	})
}

func messages(r request) (all []*primitive.Message) {
	for _, fields := range r.Messages {
		m := primitive.NewMessage(r.Topic, []byte(fields.Body))
		m.WithTag(fields.Tag).WithKeys(strings.Fields(fields.Keys))
		for name, value := range fields.Properties {
			m.WithProperty(name, value)
		}
		if r.DelayLevel != 0 {
			m.WithDelayTimeLevel(r.DelayLevel)
		}
		if r.Timer != "" {
			m.WithProperty(r.Timer, strconv.FormatInt(r.Time, 10))
		}
		all = append(all, m)
	}
	return all
}

func sendSync(from source, batch ...*primitive.Message) (any, error) {
	p, err := from()
	if err != nil {
		return nil, err
	}
	result, err := p.SendSync(context.Background(), batch...)
	if err != nil {
		return nil, err
	}
	return receipt(result)
}

func receipt(result *primitive.SendResult) (any, error) {
	if result.Status != primitive.SendOK {
		return nil, errors.New(result.String())
	}
	return object{
		"queue":     result.MessageQueue.QueueId,
		"offset":    result.QueueOffset,
		"unique_id": result.MsgID,
		"offset_id": result.OffsetMsgID,
	}, nil
}

func send(r request) (any, error) {
	if r.Producer != "" {
		return sendSync(producers[r.Producer].plain, messages(r)...)
	}
	return sendSync(sharedProducer, messages(r)...)
}

func sendByKey(r request) (any, error) {
	return sendSync(keyedProducer, messages(r)[0].WithShardingKey(r.Key))
}

func sendTwice(r request) (any, error) {
	m := messages(r)[0]
	first, err := sendSync(sharedProducer, m)
	if err != nil {
		return nil, err
	}
	second, err := sendSync(sharedProducer, m)
	return []any{first, second}, err
}

func sendOneway(r request) (any, error) {
	p, err := sharedProducer()
	if err != nil {
		return nil, err
	}
	return nil, p.SendOneWay(context.Background(), messages(r)...)
}

func sendRequest(r request) (any, error) {
	p, err := sharedProducer()
	if err != nil {
		return nil, err
	}
	answer, err := p.Request(context.Background(), requestTimeout, messages(r)[0])
	if err != nil {
		return nil, err
	}
	return string(answer.Body), nil
}
