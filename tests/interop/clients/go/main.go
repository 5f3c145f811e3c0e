// Drives the official Go client: answers each line of JSON on standard input with one on standard
// output.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

var nameserver = os.Getenv("NAMESRV_ADDR")

type message struct {
	Body       string            `json:"body"`
	Tag        string            `json:"tag"`
	Keys       string            `json:"keys"`
	Properties map[string]string `json:"properties"`
}

type request struct {
	Op, Topic, Group, Style, Tags, Address string
	Queue, Queues, Limit                   int
	Offset                                 int64
	Messages                               []message
}

type object = map[string]any

var operations = map[string]func(request) (any, error){
	"send":             send,
	"send_batch":       send,
	"send_oneway":      sendOneway,
	"send_delayed":     sendDelayed,
	"send_transaction": sendTransaction,
	"subscribe":        subscribe,
	"received":         received,
	"unsubscribe":      unsubscribe,
	"pull":             pull,
	"put_topic":        putTopic,
	"queue_count":      queueCount,
	"delete_topic":     deleteTopic,
}

func resolver() primitive.NsResolver {
	return primitive.NewPassthroughResolver([]string{nameserver})
}

func answer(r request) object {
	result, err := operations[r.Op](r)
	if err == nil {
		return object{"result": result}
	}
	// The client gives the server's code only as text.
	var code int
	if _, unread := fmt.Sscanf(err.Error(), "CODE: %d", &code); unread != nil {
		return object{"error": err.Error()}
	}
	return object{"error": err.Error(), "code": code}
}

func main() {
	requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	os.Stdout = os.Stderr // The library prints there, and it must carry only answers.
	for {
		var r request
		if err := requests.Decode(&r); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if err := answers.Encode(answer(r)); err != nil {
			log.Fatal(err)
		}
	}
}
