package interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSONObject;
import java.util.HashMap;
import java.util.List;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.MessageExt;

/** What the client saw, in the form that the tests read. */
final class Reports {
    private Reports() {
    }

    static JSONObject receipt(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK) {
            throw new IllegalStateException(result.toString());
        }
        return new JSONObject()
            .fluentPut("queue", result.getMessageQueue().getQueueId())
            .fluentPut("offset", result.getQueueOffset())
            .fluentPut("unique_id", result.getMsgId())
            .fluentPut("offset_id", result.getOffsetMsgId());
    }

    static JSONObject delivery(MessageExt message) {
        return new JSONObject()
            .fluentPut("body", new String(message.getBody(), UTF_8))
            .fluentPut("tag", message.getTags())
            .fluentPut("keys", message.getKeys())
            .fluentPut("properties", new HashMap<>(message.getProperties()))
            .fluentPut("topic", message.getTopic())
            .fluentPut("queue", message.getQueueId())
            .fluentPut("offset", message.getQueueOffset())
            .fluentPut("unique_id", message.getMsgId())
            .fluentPut("stored_at", message.getStoreTimestamp())
            .fluentPut("stored_size", message.getStoreSize())
            .fluentPut("retries", message.getReconsumeTimes())
            .fluentPut("received_at", System.currentTimeMillis());
    }

    static List<JSONObject> deliveries(List<MessageExt> messages) {
        return messages == null ? List.of() : messages.stream().map(Reports::delivery).toList();
    }
}
