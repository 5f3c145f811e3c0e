package interop;

import com.alibaba.fastjson.JSONObject;
import java.lang.reflect.Method;
import java.util.Arrays;
import java.util.List;
import java.util.Set;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;

/** Asks for a queue's lock as an orderly consumer does, under any client id. */
final class Locks {
    private Locks() {
    }

    static void register(Driver driver, DefaultMQProducer producer) {
        MQClientAPIImpl api = MQClientManager.getInstance()
            .getOrCreateMQClientInstance(producer)
            .getMQClientAPIImpl();
        // The class of its body moved to another package in version 5.
        Method lock = Arrays.stream(MQClientAPIImpl.class.getMethods())
            .filter(method -> method.getName().equals("lockBatchMQ"))
            .findAny().orElseThrow();
        driver.query("lock", request -> {
            String json = new JSONObject()
                .fluentPut("consumerGroup", request.get("group"))
                .fluentPut("clientId", request.get("holder"))
                .fluentPut("mqSet", List.of(Lookups.queue(request)))
                .toJSONString();
            Object body = JSONObject.parseObject(json, lock.getParameterTypes()[1]);
            Object granted = lock.invoke(api, request.get("address"), body, Driver.TIMEOUT_MILLIS);
            return granted.equals(Set.of(Lookups.queue(request)));
        });
    }
}
