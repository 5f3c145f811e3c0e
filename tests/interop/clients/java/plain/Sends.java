package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;

/** Sends, in each of the producer's modes. */
final class Sends {
    private Sends() {
    }

    static DefaultMQProducer register(Driver driver) throws MQClientException {
        var producer = new TransactionMQProducer("java-producer");
        producer.setNamesrvAddr(Driver.NAMESERVER);
        producer.setSendMsgTimeout(Driver.TIMEOUT_MILLIS);
        producer.setMqClientApiTimeout(Driver.TIMEOUT_MILLIS);
        producer.setMaxMessageSize(Driver.MAX_MESSAGE_BYTES);
        producer.setTransactionListener(new AlwaysCommit());
        producer.start();

        driver.query("send", request -> Reports.receipt(request.containsKey("queue")
            ? producer.send(message(request), Lookups.queue(request))
            : producer.send(message(request))));
        driver.query("send_batch", request -> Reports.receipt(producer.send(messages(request))));
        driver.command("send_oneway", request -> producer.sendOneway(message(request)));
        driver.command("send_transaction",
            request -> producer.sendMessageInTransaction(message(request), null));
        driver.command("send_delayed", request -> {
            Message message = message(request);
            message.setDelayTimeLevel(1);
            producer.send(message);
        });
        driver.command("send_timed", request -> {
            // What setDelayTimeSec does in version 5.
            Message message = message(request);
            MessageAccessor.putProperty(message, "TIMER_DELAY_SEC", "60");
            producer.send(message);
        });
        return producer;
    }

    private static Message message(JSONObject request) {
        return messages(request).get(0);
    }

    private static List<Message> messages(JSONObject request) {
        return request.getJSONArray("messages").stream().map(JSONObject.class::cast).map(fields -> {
            var message = new Message(
                request.getString("topic"), fields.getString("tag"), fields.getString("keys"),
                fields.getString("body").getBytes(UTF_8));
            fields.getJSONObject("properties")
                .forEach((name, value) -> message.putUserProperty(name, (String) value));
            return message;
        }).toList();
    }
}
