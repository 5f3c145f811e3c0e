package interop;

import com.alibaba.fastjson.JSONObject;
import java.lang.reflect.Type;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.function.ToLongFunction;
import org.apache.rocketmq.common.MQVersion;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Manages topics, groups and their offsets through the library behind mqadmin. */
final class Admin {
    private static final String CLUSTER = "DefaultCluster";

    private Admin() {
    }

    static void register(Driver driver) throws Exception {
        var admin = new DefaultMQAdminExt(Driver.TIMEOUT_MILLIS);
        admin.setNamesrvAddr(Driver.NAMESERVER);
        admin.start();
        topics(driver, admin);
        groups(driver, admin);
    }

    private static void topics(Driver driver, DefaultMQAdminExt admin) {
        driver.command("put_topic", request -> {
            // Bound by name, because only version 5 has `attributes`.
            TopicConfig config = request.toJavaObject(TopicConfig.class);
            config.setTopicName(request.getString("topic"));
            config.setReadQueueNums(request.getIntValue("queues"));
            config.setWriteQueueNums(request.getIntValue("queues"));
            admin.createAndUpdateTopicConfig(request.getString("address"), config);
        });
        driver.query("topic_config", request ->
            admin.examineTopicConfig(request.getString("address"), request.getString("topic")));
        driver.query("queue_count", request -> admin
            .examineTopicRouteInfo(request.getString("topic"))
            .getQueueDatas().stream().mapToInt(queues -> queues.getWriteQueueNums()).sum());
        driver.command("delete_topic", request -> {
            String topic = request.getString("topic");
            admin.deleteTopicInBroker(Set.of(request.getString("address")), topic);
            // Version 5 swapped the last two parameters.
            if (MQVersion.getVersionDesc(MQVersion.CURRENT_VERSION).startsWith("V4")) {
                admin.deleteTopicInNameServer(Set.of(Driver.NAMESERVER), topic, CLUSTER);
            } else {
                admin.deleteTopicInNameServer(Set.of(Driver.NAMESERVER), CLUSTER, topic);
            }
        });
    }

    private static void groups(Driver driver, DefaultMQAdminExt admin) throws Exception {
        // SubscriptionGroupConfig moved to another package in version 5.
        Type groupConfig = DefaultMQAdminExt.class
            .getMethod("examineSubscriptionGroupConfig", String.class, String.class)
            .getReturnType();
        driver.command("put_group", request -> admin.createAndUpdateSubscriptionGroupConfig(
            request.getString("address"), request.getObject("config", groupConfig)));
        driver.query("group_config", request -> admin
            .getAllSubscriptionGroup(request.getString("address"), Driver.TIMEOUT_MILLIS)
            .getSubscriptionGroupTable().get(request.getString("group")));
        driver.command("delete_group", request -> admin.deleteSubscriptionGroup(
            request.getString("address"), request.getString("group"), true));
        driver.query("committed", request -> byQueue(
            admin.examineConsumeStats(request.getString("group"), request.getString("topic"))
                .getOffsetTable(),
            offsets -> offsets.getConsumerOffset()));
        driver.query("reset", request -> byQueue(reset(admin, request), Long::longValue));
    }

    private static Map<MessageQueue, Long> reset(DefaultMQAdminExt admin, JSONObject request)
            throws Exception {
        return admin.resetOffsetByTimestamp(
            request.getString("topic"), request.getString("group"), request.getLongValue("time"),
            true);
    }

    private static <T> long[] byQueue(Map<MessageQueue, T> table, ToLongFunction<T> offset) {
        return new TreeMap<>(table).values().stream().mapToLong(offset).toArray();
    }
}
