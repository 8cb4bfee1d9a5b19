import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Arguments: the broker, the topic, and then a codec and a file for each record. */
public class Produce {
    public static void main(String[] arguments) throws Exception {
        for (int at = 2; at < arguments.length; at += 2) {
            Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0], "compression.type", arguments[at]);
            try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
                byte[] value = Files.readAllBytes(Path.of(arguments[at + 1]));
                producer.send(new ProducerRecord<>(arguments[1], 0, null, value)).get();
            }
        }
    }
}
