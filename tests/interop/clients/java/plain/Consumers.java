package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/**
 * The push, lite pull and pull consumers. They rebalance at the default 20 seconds, so that only a
 * notice from the broker can make them quick.
 */
@SuppressWarnings("deprecation") // DefaultMQPullConsumer is deprecated, and widely used.
final class Consumers {
    private static final int POLL_MILLIS = 50;

    private Consumers() {
    }

    static void register(Driver driver) throws MQClientException {
        Subscriptions.register(driver, Map.of("push", Consumers::push, "lite", Consumers::lite));

        var puller = new DefaultMQPullConsumer("java-puller");
        puller.setNamesrvAddr(Driver.NAMESERVER);
        puller.start();
        driver.query("pull", request -> pull(puller, request));
    }

    private static AutoCloseable push(JSONObject request, List<MessageExt> inbox)
            throws MQClientException {
        var consumer = new DefaultMQPushConsumer(request.getString("group"));
        consumer.setNamesrvAddr(Driver.NAMESERVER);
        consumer.setHeartbeatBrokerInterval(Driver.HEARTBEAT_MILLIS);
        consumer.subscribe(request.getString("topic"), request.getString("tags"));
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            inbox.addAll(messages);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return consumer::shutdown;
    }

    private static AutoCloseable lite(JSONObject request, List<MessageExt> inbox)
            throws MQClientException {
        var consumer = new DefaultLitePullConsumer(request.getString("group"));
        consumer.setNamesrvAddr(Driver.NAMESERVER);
        consumer.subscribe(request.getString("topic"), request.getString("tags"));
        consumer.start();
        return Subscriptions.keepPolling(
            () -> consumer.poll(POLL_MILLIS), inbox, consumer::shutdown);
    }

    private static JSONObject pull(DefaultMQPullConsumer puller, JSONObject request)
            throws Exception {
        MessageQueue queue = Lookups.queue(request);
        String tags = request.getString("tags");
        long offset = request.getLongValue("offset");
        int limit = request.getIntValue("limit");
        PullResult result = request.getBooleanValue("wait")
            ? puller.pullBlockIfNotFound(queue, tags, offset, limit)
            : puller.pull(queue, tags, offset, limit);
        return new JSONObject()
            .fluentPut("next", result.getNextBeginOffset())
            .fluentPut("bounds", List.of(result.getMinOffset(), result.getMaxOffset()))
            .fluentPut("deliveries", Reports.deliveries(result.getMsgFoundList()));
    }
}
