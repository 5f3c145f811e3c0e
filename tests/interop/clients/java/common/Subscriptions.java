package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.apache.rocketmq.common.message.MessageExt;

/** The running consumers, one a group, and what each has received. */
final class Subscriptions {
    /** Starts a consumer that fills the inbox, and returns what stops it. */
    interface Starter {
        AutoCloseable start(JSONObject request, List<MessageExt> inbox) throws Exception;
    }

    private record Subscription(AutoCloseable consumer, List<MessageExt> inbox) {
    }

    private Subscriptions() {
    }

    static void register(Driver driver, Map<String, Starter> styles) {
        var groups = new HashMap<String, Subscription>();
        driver.command("subscribe", request -> {
            var inbox = new CopyOnWriteArrayList<MessageExt>();
            AutoCloseable consumer = styles.get(request.getString("style")).start(request, inbox);
            groups.put(request.getString("group"), new Subscription(consumer, inbox));
        });
        driver.query("received",
            request -> Reports.deliveries(groups.get(request.getString("group")).inbox()));
        driver.command("unsubscribe",
            request -> groups.remove(request.getString("group")).consumer().close());
    }

    /** Polls into the inbox until closed, and then closes the consumer. */
    static AutoCloseable keepPolling(
            Supplier<List<MessageExt>> poll, List<MessageExt> inbox, AutoCloseable consumer) {
        var poller = Executors.newSingleThreadScheduledExecutor();
        poller.scheduleWithFixedDelay(() -> inbox.addAll(poll.get()), 0, 1, TimeUnit.MILLISECONDS);
        return () -> {
            poller.shutdown();
            poller.awaitTermination(Driver.TIMEOUT_MILLIS, TimeUnit.MILLISECONDS);
            consumer.close();
        };
    }
}
