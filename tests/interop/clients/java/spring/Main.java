package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQPushConsumerLifecycleListener;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.apache.rocketmq.spring.support.RocketMQHeaders;
import org.springframework.boot.Banner;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.context.support.GenericApplicationContext;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;

/** Drives the Spring starter. The producer and each consumer are applications of their own. */
@EnableAutoConfiguration
public class Main {
    private static final int POLL_MILLIS = 50;

    /** A listener as an application would declare it. */
    @RocketMQMessageListener(
        topic = "${topic}", consumerGroup = "${group}", selectorExpression = "${tags}")
    public static class Listener
            implements RocketMQListener<MessageExt>, RocketMQPushConsumerLifecycleListener {
        private final List<MessageExt> inbox;

        Listener(List<MessageExt> inbox) {
            this.inbox = inbox;
        }

        @Override
        public void prepareStart(DefaultMQPushConsumer consumer) {
            consumer.setHeartbeatBrokerInterval(Driver.HEARTBEAT_MILLIS);
        }

        @Override
        public void onMessage(MessageExt message) {
            inbox.add(message);
        }
    }

    public static void main(String[] arguments) throws Exception {
        var driver = new Driver();
        RocketMQTemplate template = application(Map.of(
            "rocketmq.producer.group", "spring-producer",
            "rocketmq.producer.send-message-timeout", Driver.TIMEOUT_MILLIS,
            "rocketmq.producer.max-message-size", Driver.MAX_MESSAGE_BYTES))
            .run().getBean(RocketMQTemplate.class);
        ((TransactionMQProducer) template.getProducer()).setTransactionListener(new AlwaysCommit());

        sends(driver, template);
        Lookups.register(driver, template.getProducer());
        Subscriptions.register(driver, Map.of("push", Main::push, "lite", Main::lite));
        driver.serve();
    }

    private static SpringApplicationBuilder application(Map<String, Object> properties) {
        return new SpringApplicationBuilder(Main.class)
            .bannerMode(Banner.Mode.OFF)
            .properties("rocketmq.name-server=" + Driver.NAMESERVER)
            .properties(properties);
    }

    private static AutoCloseable push(JSONObject request, List<MessageExt> inbox) {
        return application(request)
            .initializers((GenericApplicationContext context) ->
                context.registerBean(Listener.class, () -> new Listener(inbox)))
            .run();
    }

    private static AutoCloseable lite(JSONObject request, List<MessageExt> inbox) {
        var context = application(Map.of(
            "rocketmq.pull-consumer.group", request.get("group"),
            "rocketmq.pull-consumer.topic", request.get("topic"),
            "rocketmq.pull-consumer.selector-expression", request.get("tags"))).run();
        RocketMQTemplate template = context.getBean(RocketMQTemplate.class);
        return Subscriptions.keepPolling(
            () -> template.receive(MessageExt.class, POLL_MILLIS), inbox, context);
    }

    private static void sends(Driver driver, RocketMQTemplate template) {
        driver.query("send",
            request -> Reports.receipt(template.syncSend(destination(request), message(request))));
        driver.query("send_batch",
            request -> Reports.receipt(template.syncSend(destination(request), messages(request))));
        driver.command("send_oneway",
            request -> template.sendOneWay(destination(request), message(request)));
        driver.command("send_transaction", request ->
            template.sendMessageInTransaction(destination(request), message(request), null));
        driver.command("send_delayed", request ->
            template.syncSend(destination(request), message(request), Driver.TIMEOUT_MILLIS, 1));
        driver.command("send_timed", request ->
            template.syncSendDelayTimeSeconds(destination(request), message(request), 60));
    }

    /** The tag is part of the destination, so a batch has only one. */
    private static String destination(JSONObject request) {
        String tag = request.getJSONArray("messages").getJSONObject(0).getString("tag");
        return request.getString("topic") + ":" + tag;
    }

    private static Message<String> message(JSONObject request) {
        return messages(request).get(0);
    }

    private static List<Message<String>> messages(JSONObject request) {
        return request.getJSONArray("messages").stream()
            .map(JSONObject.class::cast)
            .map(fields -> MessageBuilder.withPayload(fields.getString("body"))
                .setHeader(RocketMQHeaders.KEYS, fields.getString("keys"))
                .copyHeaders(fields.getJSONObject("properties"))
                .build())
            .toList();
    }
}
