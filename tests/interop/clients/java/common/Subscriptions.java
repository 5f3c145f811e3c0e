package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.apache.rocketmq.common.message.MessageExt;

/** The running consumers, and what each has received. */
final class Subscriptions {
    /** Starts a consumer that fills the inbox, and returns what stops it. */
    interface Starter {
        AutoCloseable start(JSONObject request, Inbox inbox) throws Exception;
    }

    private record Subscription(AutoCloseable consumer, Inbox inbox) {
    }

    private Subscriptions() {
    }

    static void register(Driver driver, Map<String, Starter> styles) {
        var members = new HashMap<String, Subscription>();
        driver.command("subscribe", request -> {
            var inbox = new Inbox(request);
            AutoCloseable consumer = styles.get(request.getString("style")).start(request, inbox);
            members.put(request.getString("member"), new Subscription(consumer, inbox));
        });
        driver.query("received",
            request -> members.get(request.getString("member")).inbox().received());
        driver.query("take", request -> members.get(request.getString("member")).inbox().take());
        driver.command("unsubscribe",
            request -> members.remove(request.getString("member")).consumer().close());
    }

    /** Polls into the inbox until closed, and then closes the consumer. */
    static AutoCloseable keepPolling(
            Supplier<List<MessageExt>> poll, Inbox inbox, AutoCloseable consumer) {
        var poller = Executors.newSingleThreadScheduledExecutor();
        poller.scheduleWithFixedDelay(() -> inbox.handle(poll.get()), 0, 1, TimeUnit.MILLISECONDS);
        return () -> {
            poller.shutdown();
            poller.awaitTermination(Driver.TIMEOUT_MILLIS, TimeUnit.MILLISECONDS);
            consumer.close();
        };
    }
}
