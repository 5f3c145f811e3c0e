package interop;

import com.alibaba.fastjson.JSONObject;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.rocketmq.common.message.MessageExt;

/** A consumer's handler, which notes each delivery, and is as slow and faulty as it was told. */
final class Inbox {
    private final BlockingQueue<JSONObject> received = new LinkedBlockingQueue<>();
    private final Map<String, Integer> attempts = new ConcurrentHashMap<>();
    private final JSONObject failures;
    private final long workMillis;

    Inbox(JSONObject request) {
        failures = request.getJSONObject("failures");
        workMillis = request.getLongValue("work_ms");
    }

    /** Tells whether every message was handled. */
    boolean handle(List<MessageExt> messages) {
        boolean handled = true;
        for (MessageExt message : messages) {
            handled &= handle(message);
        }
        return handled;
    }

    boolean handle(MessageExt message) {
        JSONObject delivery = Reports.delivery(message);
        received.add(delivery);
        try {
            Thread.sleep(workMillis);
        } catch (InterruptedException stopped) {
            Thread.currentThread().interrupt();
            return false;
        }
        String body = delivery.getString("body");
        return !failures.containsKey(body)
            || attempts.merge(body, 1, Integer::sum) > failures.getIntValue(body);
    }

    List<JSONObject> received() {
        return List.copyOf(received);
    }

    List<JSONObject> take() {
        var taken = new ArrayList<JSONObject>();
        received.drainTo(taken);
        return taken;
    }
}
