import django.db.models.deletion
import django.utils.timezone
import tracker.alerts.models
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Bookmark',
            fields=[
                ('project', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='+', serialize=False, to='accounts.project')),
                ('turn', models.BigIntegerField(default=0)),
                ('policy_version', models.CharField(blank=True, max_length=16)),
                ('run_budgets', models.TextField(blank=True)),
                ('rejudge_from', models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name='Rules',
            fields=[
                ('project', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='+', serialize=False, to='accounts.project')),
                ('kinds_off', models.JSONField(default=list)),
                ('spike_factor', models.PositiveIntegerField(default=3)),
                ('spike_floor_nanos', models.BigIntegerField(default=250000000)),
                ('failure_percent', models.PositiveIntegerField(default=40)),
                ('failure_min_calls', models.PositiveIntegerField(default=20)),
            ],
        ),
        migrations.CreateModel(
            name='Alert',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.TextField(choices=[('threshold', 'Budget threshold'), ('overrun', 'Run over its limit'), ('stopped', 'Run stopped'), ('paused', 'Run paused'), ('looping', 'Run looping'), ('forecast', 'Budget forecast'), ('spike', 'Spend spike'), ('tool_failures', 'Tool failing'), ('unpriced', 'Model with no price')])),
                ('cause', models.TextField()),
                ('stage', models.TextField(blank=True)),
                ('severity', models.TextField(choices=[('info', 'Info'), ('warning', 'Warning'), ('critical', 'Critical')])),
                ('agent', models.TextField(blank=True)),
                ('title', models.TextField()),
                ('detail', models.TextField(blank=True)),
                ('link', models.TextField()),
                ('facts', models.JSONField(default=dict)),
                ('muted', models.BooleanField(default=False)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('acknowledged_at', models.DateTimeField(blank=True, null=True)),
                ('acknowledged_by', models.TextField(blank=True)),
                ('project', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='alerts', to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Channel',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.TextField()),
                ('name', models.CharField(max_length=100)),
                ('secrets', models.JSONField()),
                ('agents', models.JSONField(default=list)),
                ('min_severity', models.TextField(choices=[('info', 'Info'), ('warning', 'Warning'), ('critical', 'Critical')], default='info')),
                ('created_at', models.DateTimeField(auto_now_add=True)),
                ('leased_until_us', models.BigIntegerField(default=0)),
                ('quiet_until_us', models.BigIntegerField(default=0)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='channels', to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Message',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('public_id', models.CharField(default=tracker.alerts.models.new_message_id, max_length=36)),
                ('title', models.TextField()),
                ('size', models.IntegerField()),
                ('status', models.TextField(choices=[('pending', 'Pending'), ('sent', 'Sent'), ('failed', 'Failed')], default='pending')),
                ('attempts', models.IntegerField(default=0)),
                ('error', models.TextField(blank=True)),
                ('reached', models.JSONField(default=list)),
                ('created_us', models.BigIntegerField()),
                ('due_us', models.BigIntegerField()),
                ('sent_us', models.BigIntegerField(default=0)),
                ('channel', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='messages', to='alerts.channel')),
            ],
        ),
        migrations.CreateModel(
            name='Delivery',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('alert', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='alerts.alert')),
                ('channel', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='alerts.channel')),
                ('message', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='alerts.message')),
            ],
        ),
        migrations.CreateModel(
            name='Mute',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.TextField(choices=[('threshold', 'Budget threshold'), ('overrun', 'Run over its limit'), ('stopped', 'Run stopped'), ('paused', 'Run paused'), ('looping', 'Run looping'), ('forecast', 'Budget forecast'), ('spike', 'Spend spike'), ('tool_failures', 'Tool failing'), ('unpriced', 'Model with no price')])),
                ('agent', models.TextField(blank=True)),
                ('until', models.DateTimeField()),
                ('muted_by', models.TextField()),
                ('project', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='mutes', to='accounts.project')),
            ],
        ),
        migrations.AddIndex(
            model_name='alert',
            index=models.Index(models.F('project'), models.F('id'), name='alert_by_project'),
        ),
        migrations.AddIndex(
            model_name='alert',
            index=models.Index(models.F('project'), models.F('id'), condition=models.Q(('acknowledged_at', None), ('muted', False)), name='alert_open'),
        ),
        migrations.AddConstraint(
            model_name='alert',
            constraint=models.UniqueConstraint(fields=('project', 'cause', 'stage'), name='one_alert'),
        ),
        migrations.AddIndex(
            model_name='message',
            index=models.Index(models.F('channel'), models.F('created_us'), name='message_by_channel'),
        ),
        migrations.AddIndex(
            model_name='message',
            index=models.Index(models.F('channel'), models.F('due_us'), condition=models.Q(('status', 'pending')), name='message_due'),
        ),
        migrations.AddIndex(
            model_name='delivery',
            index=models.Index(models.F('channel'), models.F('message'), models.F('id'), name='delivery_by_channel'),
        ),
        migrations.AddConstraint(
            model_name='delivery',
            constraint=models.UniqueConstraint(fields=('alert', 'channel'), name='one_delivery'),
        ),
        migrations.AddConstraint(
            model_name='mute',
            constraint=models.UniqueConstraint(fields=('project', 'kind', 'agent'), name='one_mute'),
        ),
    ]
