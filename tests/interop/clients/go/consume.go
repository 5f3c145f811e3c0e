package main

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

// A subscription is a running consumer and what it has received.
type subscription struct {
	stop  func() error
	lock  sync.Mutex
	inbox []*primitive.MessageExt
}

var subscriptions = map[string]*subscription{}

func (s *subscription) add(batch []*primitive.MessageExt) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.inbox = append(s.inbox, batch...)
}

// instance gives a client connections of its own, as it would have in a process of its own.
func instance(name string) string {
	return fmt.Sprintf("%s-%d-%d", name, os.Getpid(), time.Now().UnixNano())
}

func consumerOptions(group string) []consumer.Option {
	return []consumer.Option{
		consumer.WithNsResolver(resolver()),
		consumer.WithGroupName(group),
		consumer.WithInstance(instance(group)),
		consumer.WithConsumerModel(consumer.Clustering),
	}
}

func selector(r request) consumer.MessageSelector {
	return consumer.MessageSelector{Type: consumer.TAG, Expression: r.Tags}
}

func subscribe(r request) (any, error) {
	s := &subscription{}
	subscriptions[r.Group] = s
	if r.Style == "lite" {
		return nil, s.poll(r)
	}
	return nil, s.push(r)
}

func (s *subscription) push(r request) error {
	c, err := rocketmq.NewPushConsumer(consumerOptions(r.Group)...)
	if err != nil {
		return err
	}
	s.stop = c.Shutdown
	listener := func(_ context.Context, m ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		s.add(m)
		return consumer.ConsumeSuccess, nil
	}
	if err := c.Subscribe(r.Topic, selector(r), listener); err != nil {
		return err
	}
	return c.Start()
}

func startPullConsumer(group string, r request) (rocketmq.PullConsumer, error) {
	c, err := rocketmq.NewPullConsumer(consumerOptions(group)...)
	if err != nil {
		return nil, err
	}
	if err := c.Subscribe(r.Topic, selector(r)); err != nil {
		return nil, err
	}
	return c, c.Start()
}

// poll is this client's counterpart of Java's lite pull consumer.
func (s *subscription) poll(r request) error {
	c, err := startPullConsumer(r.Group, r)
	if err != nil {
		return err
	}
	running, cancel := context.WithCancel(context.Background())
	s.stop = func() error {
		cancel()
		return c.Shutdown()
	}
	go func() {
		for running.Err() == nil {
			// Its only error means that nothing came.
			if batch, err := c.Poll(running, time.Second); err == nil {
				s.add(batch.GetMsgList())
				c.ACK(running, batch, consumer.ConsumeSuccess)
			}
		}
	}()
	return nil
}

func received(r request) (any, error) {
	s := subscriptions[r.Group]
	s.lock.Lock()
	defer s.lock.Unlock()
	return deliveries(s.inbox), nil
}

func unsubscribe(r request) (any, error) {
	defer delete(subscriptions, r.Group)
	return nil, subscriptions[r.Group].stop()
}

// pull always waits for a message: the client has no way to ask otherwise.
func pull(r request) (any, error) {
	c, err := startPullConsumer("go-puller-"+r.Topic, r)
	if err != nil {
		return nil, err
	}
	defer c.Shutdown()
	queue := &primitive.MessageQueue{Topic: r.Topic, BrokerName: "broker-a", QueueId: r.Queue}
	result, err := c.PullFrom(context.Background(), queue, r.Offset, r.Limit)
	if err != nil {
		return nil, err
	}
	return object{
		"next":       result.NextBeginOffset,
		"bounds":     []int64{result.MinOffset, result.MaxOffset},
		"deliveries": deliveries(result.GetMessageExts()),
	}, nil
}

func deliveries(batch []*primitive.MessageExt) []object {
	all := []object{}
	for _, m := range batch {
		all = append(all, object{
			"body":        string(m.Body),
			"tag":         m.GetTags(),
			"keys":        m.GetKeys(),
			"properties":  m.GetProperties(),
			"topic":       m.Topic,
			"queue":       m.Queue.QueueId,
			"offset":      m.QueueOffset,
			"unique_id":   m.MsgId,
			"stored_at":   m.StoreTimestamp,
			"stored_size": m.StoreSize,
		})
	}
	return all
}
